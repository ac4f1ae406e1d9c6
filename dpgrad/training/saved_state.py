"""Carries a run's privacy state in an optimizer's `state_dict`, and in Accelerate's folder."""

import dataclasses
import math
import os
import warnings
import weakref
from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from dpgrad import accelerated
from dpgrad.accounting.history import of_training
from dpgrad.files import replacing
from dpgrad.mechanism.ledger import Spent
from dpgrad.training import privacy_state
from dpgrad.training.privacy_state import Progress
from dpgrad.training.run import Run

# Global, because torch lists no hooks of an optimizer, and a later run must remove those of an earlier one.
_hooks: "weakref.WeakKeyDictionary[Optimizer, list[RemovableHandle]]" = weakref.WeakKeyDictionary()


def progress_of(run: Run) -> Progress:
    settings, clipping = run.settings, run.settings.clipping
    return Progress(run.steps, run.position, settings.noise_multiplier, clipping.bound, clipping.shares)


def resume(run: Run, spent: Spent | None, progress: Progress | None) -> None:
    if progress is not None:
        run.steps, run.position = progress.steps, progress.position
        run.passes.excuse()
        if run.source is not None:
            run.source.resume_at(progress.position)
    if spent is not None:
        run.ledger.join(spent)
        warn_of_new_rate(run, spent)
    if (correlation := run.correlation) is not None and run.ledger.brought_steps > run.planned_after:
        run.correlate(correlation.resumed(run.ledger.history, run.steps))


def warn_of_new_rate(run: Run, spent: Spent) -> None:
    """A cycle of correlated noise was filed at a multiple of its rate."""
    if run.source is None or not (history := of_training(spent.history or [], spent.by_optimizer)):
        return
    sampling, bands = run.source.sampling, spent.setup.noise_bands if spent.setup else 1
    share = sampling.batch_size / sampling.population.size
    rates = {sampling.rate, *(count * share for count in range(1, bands + 1))}
    rates |= {1.0} if spent.setup and spent.setup.noise_window > 1 else set()
    if not any(math.isclose(rate, before) for rate in rates for before in {step[1] for step in history}):
        warnings.warn(
            f"The checkpoint's steps had the sampling rate {history[-1][1]:.6g}, and this run has "
            f"{sampling.rate:.6g}: a batch of {sampling.batch_size:g} out of {sampling.population.size}. "
            "Epsilon counts each step at its own rate. To keep the rate, give the same data set, and the "
            "same batch size over all ranks.",
            stacklevel=1,
        )


def with_privacy(state: dict[str, Any], run: Run) -> dict[str, Any]:
    return privacy_state.with_text(state, privacy_state.encoded(run.ledger, progress_of(run)))


def taken_apart(state: dict[str, Any], run: Run) -> tuple[dict[str, Any], Callable[[], None]]:
    """The plain optimizer's state, and what to call once that has loaded. Nothing changes until then."""
    text = state["param_groups"][0].get(privacy_state.KEY)
    spent, progress = privacy_state.decoded(text) if text else (None, None)
    if spent is not None:
        run.ledger.require_joinable(spent)
    settings = run.settings if progress is None else run.settings.as_saved(progress)
    if run.correlation is not None:  # Its plan says what the remaining steps need.
        settings = dataclasses.replace(settings, noise_multiplier=run.settings.noise_multiplier)

    def finish() -> None:
        run.settings = settings
        resume(run, spent, progress)

    return privacy_state.with_text(state, ""), finish


def carry_in(plain: Optimizer, run: Run) -> None:
    """For a plain optimizer that a framework saves and loads by itself. An earlier run gives way."""
    loading: list[Callable[[], None]] = []

    def before_loading(_: Optimizer, state: dict[str, Any]) -> dict[str, Any]:
        state, finish = taken_apart(state, run)
        loading[:] = [finish]
        return state

    for hook in _hooks.get(plain, ()):
        hook.remove()
    _hooks[plain] = [
        plain.register_state_dict_post_hook(lambda _, state: with_privacy(state, run)),
        plain.register_load_state_dict_pre_hook(before_loading),
        plain.register_load_state_dict_post_hook(lambda _: loading.pop()()),
    ]


def carry_beside_weights(run: Run) -> None:
    """Accelerate's `save_state` and `load_state` take a prepared model even without its optimizer."""

    def carry(*_: Any) -> None:
        if (found := accelerated.state_folder()) is None:
            return
        path, saves = found[0] / privacy_state.FILE_NAME, found[1]
        if saves and run.tracker.topology.rank == 0:
            with replacing(path, os.getpid()) as file:
                file.write(privacy_state.encoded(run.ledger, progress_of(run)).encode())
        elif not saves and path.exists():
            resume(run, *privacy_state.decoded(path.read_text(encoding="utf-8")))

    run.tracker.watch_weights(carry)
