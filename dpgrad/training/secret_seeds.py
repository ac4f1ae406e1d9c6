"""Dropout and the other random draws of a step come from the secret key.

Draws go by row, so removing a record shifts those of the others. That changes nothing only for someone who
does not know the draws.
"""

import contextlib
from collections import Counter
from collections.abc import Iterator

from dpgrad.checks.flow import watch
from dpgrad.checks.tracker import Tracker
from dpgrad.generators import seeded
from dpgrad.mechanism.ledger import Ledger
from dpgrad.mechanism.randomness import Randomness


class SecretSeeds:
    def __init__(self, tracker: Tracker, randomness: Randomness, ledger: Ledger) -> None:
        self._tracker, self._randomness, self._ledger = tracker, randomness, ledger
        self._stream, self._uses, self._inside = -1, Counter[str](), False

    @contextlib.contextmanager
    def secret(self, purpose: str) -> Iterator[None]:
        """Meanwhile each generator has a fresh, secret state. Afterwards it has the program's own again.

        Ranks with the same records draw alike. So do sharded ranks on the host, where layers are skipped.
        """
        if self._inside:
            yield
            return
        if self._stream != self._ledger.next_stream:
            self._stream, self._uses = self._ledger.next_stream, Counter()
        self._uses[purpose] += 1
        topology, name = self._tracker.topology, ("chance", self._stream, purpose, self._uses[purpose])
        own = self._randomness.seed(*name, topology.rank)
        host = self._randomness.seed(*name) if topology.in_lockstep and purpose == "model" else own
        generators = () if purpose == "operator" else self._tracker.plans.generators()
        stack = contextlib.ExitStack()
        with watch.paused() if purpose != "operator" else contextlib.nullcontext():
            stack.enter_context(seeded(topology.device, generators, own, host))
        self._inside = True
        try:
            yield
        finally:
            self._inside = False
            with watch.paused() if purpose != "operator" else contextlib.nullcontext():
                stack.close()
