"""What makes a logical batch start again, and how all ranks come to know of it."""

import contextlib
import enum
import math
from collections.abc import Iterator

import torch

from dpgrad.distributed import Hosts, Topology
from dpgrad.errors import PrivacyError

_TAG = 128
# A rank that has failed may be awaited in a collective. Then no answer comes, and its error is raised.
_PATIENCE_SECONDS = 60


class Trigger(enum.IntEnum):
    """Where ranks differ, the highest counts."""

    NONE = 0
    MEMORY = 1
    REFUSAL = 2
    DOUBT = 3  # One rank's refusal may be only for the rows of another that could not be followed.


class Setback(BaseException):
    """No `except Exception` of the user's stops it. A microbatch of `rows` ran out of memory."""

    def __init__(self, cause: Trigger, reason: str = "", rows: float = math.inf) -> None:
        self.cause, self.reason, self.rows = cause, reason, rows


class Setbacks:
    def __init__(self, hosts: Hosts, topology: Topology) -> None:
        self._hosts, self._topology = hosts, topology
        self.is_local = hosts.alone

    def on_any_rank(self, *flags: bool) -> list[bool]:
        """Every rank asks at the same point, unless it has had a setback, which is then raised here too."""
        return self._exchange(flags, Setback(Trigger.NONE))

    @contextlib.contextmanager
    def shared(self, rows: int | None) -> Iterator[None]:
        """A setback or a refusal in here is one on every rank. With `rows`, so is running out of memory."""
        own = Setback(Trigger.NONE)
        error: BaseException | None = None
        try:
            yield
        except _Shared:
            raise
        except Setback as setback:
            own = setback
        except PrivacyError as refusal:
            own, error = Setback(Trigger.REFUSAL, str(refusal)), refusal
        except (torch.OutOfMemoryError, MemoryError, RuntimeError) as failure:
            if rows is None or not _is_out_of_memory(failure):
                raise
            own, error = Setback(Trigger.MEMORY, rows=rows), failure
        try:
            self._exchange((), own, error)
        finally:
            error = None  # Its traceback holds this frame.

    def _exchange(
        self, flags: tuple[bool, ...], own: Setback, error: BaseException | None = None
    ) -> list[bool]:
        cause, rows, found = own.cause, own.rows, list(flags)
        if not self._hosts.alone:
            values = [own.cause, own.rows, *(*flags, False, False, False)[:3]]
            waits = _PATIENCE_SECONDS if error is not None and self._topology.in_lockstep else None
            try:
                (_, highest), (rows, _), *others = self._hosts.extremes(values, _TAG, waits)
            except RuntimeError as silence:
                raise error or silence from None
            cause, found = Trigger(int(highest)), [bool(high) for _, high in others[: len(flags)]]
        if cause is Trigger.NONE:
            return found
        reason = own.reason
        if not self._hosts.alone and cause is not Trigger.MEMORY:
            reason = self._topology.highest(own.cause, own.reason)[1]
        if cause is Trigger.REFUSAL:
            raise error if self._hosts.alone and error is not None else _Refused(reason)
        raise _Again(cause, reason, rows)


class _Shared(BaseException):
    """All ranks know of it already."""


class _Again(_Shared, Setback):
    pass


class _Refused(_Shared, PrivacyError):
    pass


def _is_out_of_memory(error: BaseException) -> bool:
    """On a CPU, torch raises a plain `RuntimeError`."""
    return isinstance(error, (torch.OutOfMemoryError, MemoryError)) or "DefaultCPUAllocator" in str(error)
