"""All the taps on one model, and the call that they serve."""

from typing import Any

from torch import nn

from dpgrad.grad_sample.call import Call
from dpgrad.grad_sample.plan import Plan
from dpgrad.grad_sample.taps.tap import Switch, Tap
from dpgrad.layers.registry import is_tap, patched_forward


class Taps(Switch):
    def __init__(self, modules: list[nn.Module]) -> None:
        super().__init__()
        self.installed: dict[nn.Module, Tap] = {}
        self._modules, self._plan = modules, Plan([])
        self._seen: list[Any] = []  # `_forwards` when every tap was last known to be in place.
        self._functions = {module: _functions(module) for module in modules}

    def install(self, module: nn.Module) -> None:
        if module not in self.installed:
            self.installed[module] = Tap(self, module)
            module.forward, self._seen = self.installed[module].entry, []

    def remove(self, module: nn.Module) -> None:
        tap = self.installed.pop(module)
        tap.retire()
        if is_tap(vars(module).get("forward")):
            replaced = patched_forward(module)
            del module.forward
            if replaced is not None:
                module.forward = replaced

    def clear(self) -> None:
        for module in list(self.installed):
            self.remove(module)
        self.call, self.live, self._plan = None, False, Plan([])

    def is_in_place(self, module: nn.Module) -> bool:
        return vars(module).get("forward") is self.installed[module].entry

    def restore(self) -> bool:
        """Put back the taps that were deleted, replaced or wrapped.

        The result says whether any module, tapped or not, has got another `forward` since the last call.
        """
        if self._forwards() == self._seen:
            return False
        changed = False
        for module in self._modules:
            functions = _functions(module)
            if any(now is not before for now, before in zip(functions, self._functions[module], strict=True)):
                self._functions[module], changed = functions, True
                if module in self.installed:
                    self.remove(module)
                    self.install(module)
                    self._plan = Plan([])
            elif module in self.installed:
                module.forward = self.installed[module].entry
        self._seen = self._forwards()
        return changed

    def _forwards(self) -> list[Any]:
        """Quick, because each step begins with it."""
        modules = self._modules
        return [vars(module).get("forward") for module in modules] + [
            type(module).forward for module in modules
        ]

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


def _functions(module: nn.Module) -> tuple[Any, Any, Any]:
    """What the module computes without its tap. A method is a new object each time that it is bound."""
    patched = patched_forward(module)
    return type(module).forward, getattr(patched, "__func__", patched), getattr(patched, "__self__", None)
