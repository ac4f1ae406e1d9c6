"""Carries a run's privacy state in an optimizer's `state_dict`, and in Accelerate's folder."""

import dataclasses
import os
import weakref
from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from dpgrad.files import replacing
from dpgrad.training import accelerated, privacy_state
from dpgrad.training.run import Run

_hooks: "weakref.WeakKeyDictionary[Optimizer, list[RemovableHandle]]" = weakref.WeakKeyDictionary()


def with_privacy(state: dict[str, Any], run: Run) -> dict[str, Any]:
    return privacy_state.with_text(state, privacy_state.encoded(run.ledger, run.progress))


def taken_apart(state: dict[str, Any], run: Run) -> tuple[dict[str, Any], Callable[[], None]]:
    """The plain optimizer's state, and what to call once that has loaded. Nothing changes until then."""
    text = state["param_groups"][0].get(privacy_state.KEY)
    spent, progress = privacy_state.decoded(text) if text else (None, None)
    if spent is not None:
        run.ledger.require_joinable(spent)
    settings = run.settings if progress is None else run.settings.as_saved(progress)
    if run.banding is not None:  # Its plan says what the remaining steps need.
        settings = dataclasses.replace(settings, noise_multiplier=run.settings.noise_multiplier)

    def resume() -> None:
        run.settings = settings
        run.resume(spent, progress)

    return privacy_state.with_text(state, ""), resume


def carry_in(plain: Optimizer, run: Run) -> None:
    """For a plain optimizer that a framework saves and loads by itself. An earlier run gives way."""
    loading: list[Callable[[], None]] = []

    def before_loading(_: Optimizer, state: dict[str, Any]) -> dict[str, Any]:
        state, resume = taken_apart(state, run)
        loading[:] = [resume]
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
                file.write(privacy_state.encoded(run.ledger, run.progress).encode())
        elif not saves and path.exists():
            run.resume(*privacy_state.decoded(path.read_text(encoding="utf-8")))

    run.tracker.watch_weights(carry)
