"""What ends a logical batch or makes it start again, and how all ranks come to know of it."""

import contextlib
import enum
import math
from collections.abc import Callable, Iterator

from dpgrad.distributed import Hosts, Topology
from dpgrad.errors import PrivacyError, is_out_of_memory

_TAG = 128
# A rank that has failed may be awaited in a collective. Then no answer comes, and its error is raised.
_PATIENCE_SECONDS = 60
_TOLD = "This has ended the step on every rank."


class Trigger(enum.IntEnum):
    """Where ranks differ, the highest counts."""

    NONE = 0
    MEMORY = 1
    CRASH = 2
    REFUSAL = 3
    UNPROVEN = 4  # One rank's refusal may be only for the rows of another that could not be followed.


class Retry(BaseException):
    """No `except Exception` of the user's stops it. A microbatch of `rows` ran out of memory."""

    def __init__(self, trigger: Trigger, reason: str = "", rows: float = math.inf) -> None:
        self.trigger, self.reason, self.rows = trigger, reason, rows


class Retries:
    """`void` takes the finite epsilon from the run's steps so far, and says whether there were any."""

    def __init__(self, hosts: Hosts, topology: Topology, void: Callable[[], bool]) -> None:
        self._hosts, self._topology, self._void = hosts, topology, void
        self.is_local, self._inside = hosts.alone, False
        self._voided = False  # Since the last exchange.

    def void(self) -> bool:
        """The other ranks follow at the next exchange, whichever rank's error is then raised."""
        self._voided = self._void()
        return self._voided

    def on_any_rank(self, *flags: bool) -> list[bool]:
        """Every rank asks at the same point, unless it has failed. That failure is then raised here."""
        return self._exchange(flags, Retry(Trigger.NONE))

    @contextlib.contextmanager
    def shared(self, rows: int | None) -> Iterator[None]:
        """A retry or a failure in here is one on every rank. With `rows`, a lack of memory is a retry."""
        own = Retry(Trigger.NONE)
        error: Exception | None = None
        self._inside = True
        try:
            yield
        except _Again:
            raise
        except Retry as retry:
            own = retry
        except Exception as failure:
            if _was_told(failure):
                raise
            has_room = rows is None or not is_out_of_memory(failure)
            own, error = _ending(failure) if has_room else Retry(Trigger.MEMORY, rows=rows or 0), failure
        finally:
            self._inside = False
        try:
            self._exchange((), own, error, limited=self._topology.in_lockstep or own.trigger is Trigger.CRASH)
        finally:
            error = None  # Its traceback holds this frame.

    def tell(self, error: BaseException) -> None:
        """Raise it, and raise the same on the other ranks when they next ask. Or leave that to `shared`."""
        if isinstance(error, Exception) and not (self.is_local or self._inside or _was_told(error)):
            self._exchange((), _ending(error), error, limited=True)

    def _exchange(
        self, flags: tuple[bool, ...], own: Retry, error: Exception | None = None, *, limited: bool = False
    ) -> list[bool]:
        """If the wait is `limited`, a rank that has failed gives up at its end, and raises its own error."""
        trigger, rows, found = own.trigger, own.rows, list(flags)
        voided, self._voided = self._voided, False
        if not self.is_local:
            values = [own.trigger, own.rows, voided, *(*flags, False, False, False)[:3]]
            waits = _PATIENCE_SECONDS if error is not None and limited else None
            try:
                (_, highest), (rows, _), (_, void), *others = self._hosts.extremes(values, _TAG, waits)
            except RuntimeError as silence:
                raise error or silence from None
            trigger, found = Trigger(int(highest)), [bool(high) for _, high in others[: len(flags)]]
            if void:
                self._void()
        if trigger is Trigger.NONE:
            return found
        reason = own.reason
        if not self.is_local and trigger is not Trigger.MEMORY:
            reason = self._topology.highest(own.trigger + voided / 2, own.reason)[1]
        if trigger in (Trigger.MEMORY, Trigger.UNPROVEN):
            raise _Again(trigger, reason, rows)
        if (
            error is None
            or own.trigger is not trigger
            or (trigger is Trigger.REFUSAL and own.reason != reason)
        ):
            error = PrivacyError(reason) if trigger is Trigger.REFUSAL else RuntimeError(reason)
        if not self.is_local:
            error.add_note(_TOLD)
        raise error


class _Again(Retry):
    """All ranks know of it already."""


def _ending(error: Exception) -> Retry:
    if isinstance(error, PrivacyError):
        return Retry(Trigger.REFUSAL, str(error))
    return Retry(Trigger.CRASH, f"Another rank failed with {type(error).__name__}: {error}")


def _was_told(error: Exception) -> bool:
    return _TOLD in getattr(error, "__notes__", ())
