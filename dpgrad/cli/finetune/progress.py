"""The progress bar, and the log that goes into the output folder. All in both has noise."""

import sys
from collections import deque
from collections.abc import Callable
from typing import Any, Self

from tqdm import tqdm

from dpgrad.cli.finetune.launch import is_first_rank
from dpgrad.training.update import Update, smoothed

_EPSILONS = 50  # Each takes a while to compute, so a long run's log has only so many.


def say(message: str) -> None:
    if is_first_rank():
        tqdm.write(message)  # Above the progress bar, if there is one.
        sys.stdout.flush()


class Display:
    """If it `lags`, it reads an update's metrics only after the next, so that a GPU always has work."""

    def __init__(
        self,
        log: list[dict[str, float]],
        done: int,
        steps: int,
        epsilon: Callable[[], float],
        *,
        lags: bool,
        quiet: bool,
    ) -> None:
        self._log, self._steps, self._epsilon, self._lags = log, steps, epsilon, lags
        self._unread: deque[tuple[Update, dict[str, float]]] = deque()
        self._shown: dict[str, float] = {}
        self._bar = tqdm(total=steps, initial=done, unit="step", disable=quiet or not is_first_rank())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        self._bar.close()

    @property
    def log(self) -> list[dict[str, float]]:
        self._read(0)
        return self._log

    def add(self, update: Update) -> None:
        entry: dict[str, float] = {"step": update.step}
        if update.step % -(-self._steps // _EPSILONS) == 0 or update.step == self._steps or not self._shown:
            self._shown["epsilon"] = entry["epsilon"] = self._epsilon()
        self._log.append(entry)
        self._unread.append((update, entry))
        self._read(self._lags)
        self._bar.set_postfix({name: f"{value:.2f}" for name, value in self._shown.items()}, refresh=False)
        self._bar.update()

    def _read(self, left: int) -> None:
        while len(self._unread) > left:
            update, entry = self._unread.popleft()
            for name, value in (("loss", update.loss), ("clipped_share", update.clipped_share)):
                entry[name], self._shown[name] = value, smoothed(self._shown.get(name), value)
