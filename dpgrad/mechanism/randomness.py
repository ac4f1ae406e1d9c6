"""One secret key, and independent streams derived from it by name.

Nothing here reads a global seed. A stream's name holds its purpose, the step and the shard, so no
stream is used twice, and ranks that share the key and ask for one name get the same values.
"""

import hashlib
import os
import secrets
from collections.abc import Callable, Iterable
from typing import NoReturn

import numpy as np
import torch
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from numpy.typing import NDArray

KEY_BYTES = 32
_ZEROS = memoryview(bytes(1 << 20))


def is_seeded(generator: torch.Generator | None) -> bool:
    """One that was never seeded gives the same values in every program, so it counts as none."""
    if generator is not None and not isinstance(generator, torch.Generator):
        raise TypeError(f"Expected a torch.Generator, but got {type(generator).__name__}.")
    return (
        generator is not None and generator.initial_seed() != torch.Generator(generator.device).initial_seed()
    )


def new_secret(generator: torch.Generator | None = None) -> tuple[bytes, str]:
    """A key of 256 bits from the system, or from `generator` for a reproducible run, and a name for it."""
    if generator is None or not is_seeded(generator):
        return secrets.token_bytes(KEY_BYTES), _new_name()
    key = torch.randint(256, (KEY_BYTES,), generator=generator, device=generator.device)
    return bytes(key.tolist()), _new_name()


def _new_name() -> str:
    return os.urandom(8).hex()


class Randomness:
    """The key stays in this process: it cannot be pickled, and a forked child gets another."""

    def __init__(self, key: bytes, name: str | None = None, *, secure: bool, seeded: bool = False) -> None:
        self._key, self._name, self._process = key, name or _new_name(), os.getpid()
        self.secure, self.seeded = secure, seeded

    @property
    def name(self) -> str:
        """Tells this key's uses from those of any other, and says nothing about the key."""
        return self._secret()[1]

    def _secret(self) -> tuple[bytes, str]:
        if self._process != os.getpid():
            (self._key, self._name), self._process = new_secret(), os.getpid()
        return self._key, self._name

    def __reduce__(self) -> NoReturn:
        raise TypeError("This holds the secret key of a private run, and cannot be pickled. Leave it out.")

    def seed(self, *name: object) -> bytes:
        return self.seeds([name])[0]

    def seeds(self, names: Iterable[tuple[object, ...]]) -> list[bytes]:
        key = self._secret()[0]
        return [
            hashlib.blake2b(repr(name).encode(), key=key, digest_size=KEY_BYTES).digest() for name in names
        ]

    def words(self, *name: object) -> Callable[[NDArray[np.uint32]], None]:
        """A stream of random bits that fills the arrays it is given: AES-256 in counter mode."""
        cipher = Cipher(algorithms.AES(self.seed(*name)), modes.CTR(bytes(16))).encryptor()

        def fill(out: NDArray[np.uint32]) -> None:
            zeros = _ZEROS if out.nbytes <= len(_ZEROS) else memoryview(bytes(out.nbytes))
            cipher.update_into(zeros[: out.nbytes], out.data.cast("B"))

        return fill

    def uniforms(self, *name: object) -> Callable[[int], NDArray[np.float64]]:
        """A stream of float64 values in the open interval (0, 1)."""
        fill = self.words(*name)

        def draw(count: int) -> NDArray[np.float64]:
            words = np.empty(2 * count, np.uint32)
            fill(words)
            return ((words.view(np.uint64) >> np.uint64(12)) + 0.5) * 2.0**-52

        return draw
