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
    UNPROVEN = 3  # One rank's refusal may be only for the rows of another that could not be followed.


class Retry(BaseException):
    """No `except Exception` of the user's stops it. A microbatch of `rows` ran out of memory."""

    def __init__(self, trigger: Trigger, reason: str = "", rows: float = math.inf) -> None:
        self.trigger, self.reason, self.rows = trigger, reason, rows


class Retries:
    def __init__(self, hosts: Hosts, topology: Topology) -> None:
        self._hosts, self._topology = hosts, topology
        self.is_local = hosts.alone

    def on_any_rank(self, *flags: bool) -> list[bool]:
        """Every rank asks at the same point, unless it has raised a `Retry`, which is then raised here."""
        return self._exchange(flags, Retry(Trigger.NONE))

    @contextlib.contextmanager
    def shared(self, rows: int | None) -> Iterator[None]:
        """A retry or a refusal in here is one on every rank. With `rows`, so is running out of memory."""
        own = Retry(Trigger.NONE)
        error: BaseException | None = None
        try:
            yield
        except _Shared:
            raise
        except Retry as retry:
            own = retry
        except PrivacyError as refusal:
            own, error = Retry(Trigger.REFUSAL, str(refusal)), refusal
        except (torch.OutOfMemoryError, MemoryError, RuntimeError) as failure:
            if rows is None or not _is_out_of_memory(failure):
                raise
            own, error = Retry(Trigger.MEMORY, rows=rows), failure
        try:
            self._exchange((), own, error)
        finally:
            error = None  # Its traceback holds this frame.

    def _exchange(
        self, flags: tuple[bool, ...], own: Retry, error: BaseException | None = None
    ) -> list[bool]:
        trigger, rows, found = own.trigger, own.rows, list(flags)
        if not self._hosts.alone:
            values = [own.trigger, own.rows, *(*flags, False, False, False)[:3]]
            waits = _PATIENCE_SECONDS if error is not None and self._topology.in_lockstep else None
            try:
                (_, highest), (rows, _), *others = self._hosts.extremes(values, _TAG, waits)
            except RuntimeError as silence:
                raise error or silence from None
            trigger, found = Trigger(int(highest)), [bool(high) for _, high in others[: len(flags)]]
        if trigger is Trigger.NONE:
            return found
        reason = own.reason
        if not self._hosts.alone and trigger is not Trigger.MEMORY:
            reason = self._topology.highest(own.trigger, own.reason)[1]
        if trigger is Trigger.REFUSAL:
            raise error if self._hosts.alone and error is not None else _Refused(reason)
        raise _Again(trigger, reason, rows)


class _Shared(BaseException):
    """All ranks know of it already."""


class _Again(_Shared, Retry):
    pass


class _Refused(_Shared, PrivacyError):
    pass


def _is_out_of_memory(error: BaseException) -> bool:
    """On a CPU, torch raises a plain `RuntimeError`."""
    return isinstance(error, (torch.OutOfMemoryError, MemoryError)) or "DefaultCPUAllocator" in str(error)
