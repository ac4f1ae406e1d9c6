"""All the taps on one model, and the call that they serve."""

import contextlib
from collections.abc import Callable
from typing import Any

from torch import nn

from dpgrad.grad_sample.call import Call
from dpgrad.grad_sample.tap import Tap


class Taps:
    """They act while `call` or `observer` is set."""

    def __init__(self) -> None:
        self.installed: dict[nn.Module, Tap] = {}
        self.observer: Callable[[Tap, Any, Any], Any] | None = None
        self.call: Call | None = None
        self.live = False  # Compiled code is specialised on this alone.
        self.until_idle = contextlib.ExitStack()
        self._plan: Any = None

    def install(self, module: nn.Module) -> None:
        if module not in self.installed:
            self.installed[module] = Tap(self, module)
            module.forward = self.installed[module].entry

    def remove(self, module: nn.Module) -> None:
        tap = self.installed.pop(module)
        tap.follow(None)
        if vars(module).get("forward") is tap.entry:
            del module.forward
            if tap.replaced is not None:
                module.forward = tap.replaced

    def clear(self) -> None:
        for module in list(self.installed):
            self.remove(module)
        self.call, self.live, self._plan = None, False, None

    def activate(self, call: Call | None) -> None:
        if call is not self.call:
            self.until_idle.close()
        self.call, self.live = call, call is not None
        if call is not None and call.plan is not self._plan:
            self._plan = call.plan
            for module in call.plan.sites:
                self.install(module)
            for module, tap in self.installed.items():
                tap.follow(call.plan.sites.get(module))
