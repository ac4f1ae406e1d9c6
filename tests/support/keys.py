"""Stands in for the system's secret keys, so that a test sees the same draws and noise each time it runs."""

import os
import random
import secrets

KEY_BYTES = 32  # Importing it from dpgrad would import Triton, before conftest has set that up.


def seeded_keys(*name):
    """A `secrets.token_bytes` whose keys follow from `name`. No two are equal, even in forked processes."""
    stream, process, system = random.Random(repr(name)), os.getpid(), secrets.token_bytes

    def token_bytes(count=None):
        return stream.randbytes(count) if count == KEY_BYTES and os.getpid() == process else system(count)

    return token_bytes
