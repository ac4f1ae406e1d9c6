"""A tap stands in for one module's `forward`, and does what the plan says for that module."""

import contextlib
import functools
import inspect
import itertools
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from dpgrad import torch_private, trees
from dpgrad.distributed import tensor_parallel
from dpgrad.errors import PrivacyError
from dpgrad.forms import full_precision, grouped
from dpgrad.grad_sample import mean_losses
from dpgrad.grad_sample.axes import CallAxes, Kind, call_site, ranks_of
from dpgrad.grad_sample.call import Call
from dpgrad.grad_sample.plan import Plan, Site
from dpgrad.grad_sample.taps import compiled, head, per_record
from dpgrad.grad_sample.taps.copies import RecordCopies, expanded
from dpgrad.grad_sample.taps.products import ParameterView
from dpgrad.grad_sample.taps.routed import GroupedProducts
from dpgrad.grad_sample.taps.usual import Usual, autocast
from dpgrad.layers.registry import is_tap, patched_forward


class Switch:
    """What all taps of one model read. They act while `call` or `observer` is set."""

    def __init__(self) -> None:
        self.observer: Callable[[Tap, Any, Any], Any] | None = None
        self.call: Call | None = None
        self.live = False  # Compiled code is specialised on this alone.
        self.until_idle = contextlib.ExitStack()


class Tap:
    """Reached through the module's own `forward` attribute, so inside the hooks of FSDP2 and the user."""

    def __init__(self, taps: Switch, module: nn.Module) -> None:
        self.taps, self.module = taps, module
        self.replaced = patched_forward(module)
        self.plain = self.replaced or types.MethodType(type(module).forward, module)
        self.entry = _entry(self)
        self.follow(None)
        self.number = compiled.number_for(self)

    def retire(self) -> None:
        """From now on it only calls the module, for whoever has kept or wrapped it."""
        self.taps = Switch()
        self.follow(None)

    def follow(self, site: Site | None) -> None:
        self.site = site
        self.idle = site is None
        self.compilable = False
        self.mean_losses = site.mean_losses if site is not None and site.only_mean_losses else []
        self.rows_dim = 0 if site is None else site.rows_dim
        self.usual: Usual | None = None
        if site is not None and Usual.fits(self.module, site):
            self.usual = Usual(
                self.module, self.plain, site, lambda call, x, g: self.apply_rule(call, site, None, x, g)
            )
        if site is not None and site.only_rule and site.rule is not None and site.rule.compilable:
            self.compilable = site.layout is not None and site.layout.has_records
            self.names = tuple(name for _, name, _ in site.covered)
            self.split = None if site.split is None else tuple(site.split[:2])

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (self.plain,)

    def run(self, args: Any, kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            if self.idle or not self.taps.live:
                return self.plain(*args, **kwargs)
            if self.compilable and len(args) == 1 and not kwargs:
                return compiled.call(self.module, self.names, self.number, args[0], self.split)
            if self.mean_losses and isinstance(
                (*args, *kwargs.values())[0], Tensor
            ):  # The graph stays whole.
                rows = (*args, *kwargs.values())[0].shape[self.rows_dim]
                with mean_losses.PerRecord(self.mean_losses, mean_losses.Averaging(rows, "mean")):
                    return self.plain(*args, **kwargs)
            return self._outside_graph(args, kwargs)
        usual, call = self.usual, self.taps.call
        if usual is not None and call is not None and self.taps.observer is None and len(args) == 1:
            output = None if kwargs else usual.run(call, args[0])
            if output is not None:
                return output
        return self._eager(args, kwargs)

    def _eager(self, args: Any, kwargs: Any) -> Any:
        if self.taps.observer is not None:
            return self.taps.observer(self, args, kwargs)
        call, site = self.taps.call, self.site
        if call is None or site is None:
            return self.plain(*args, **kwargs)
        call.recomputes |= not (torch.is_grad_enabled() and torch_private.is_plain_autograd())
        if site.only_rule:
            return self._by_rule(call, site, args, kwargs)
        with torch_private.substituted(self._copies(call, site)):
            if site.per_record is not None:
                output = self._per_record(call, site, args, kwargs)
            elif site.has_loss or site.mean_losses:
                output = self._with_own_loss(call, site, args, kwargs)
            else:
                output = self._by_rule(call, site, args, kwargs)
        output = expanded(output) if site.expands else output
        return self._copied_in_backward(call, site, output) if site.recomputes else output

    _outside_graph = torch.compiler.disable(_eager)

    def _with_own_loss(self, call: Call, site: Site, args: Any, kwargs: Any) -> Any:
        by = mean_losses.Averaging(max(call.rows_in_view, 1), call.loss_reduction, not call.is_judged)
        by = by._replace(order=call.order_to_mark())
        if call.rows_in_view == call.rows > len(set(call.order)):
            by = by._replace(records=call.order, made=None if call.is_even else call.record_means)
        with mean_losses.PerRecord(site.mean_losses, by) if site.mean_losses else contextlib.nullcontext():
            if site.has_loss:
                return mean_losses.with_labels(self.plain, args, kwargs, by)
            return self._by_rule(call, site, args, kwargs)

    def _copied_in_backward(self, call: Call, site: Site, output: Any) -> Any:
        """The output, such that the parameters are `RecordCopies` again when backward recomputes it."""

        def substitute() -> None:
            with torch.enable_grad():
                self.taps.until_idle.enter_context(torch_private.substituted(self._copies(call, site)))

        def watched(tensor: Tensor) -> Tensor:
            if isinstance(tensor, RecordCopies) or not tensor.requires_grad:
                return tensor
            tensor = tensor.clone()  # So that the hook comes after FSDP2's.
            tensor.grad_fn.register_prehook(lambda _: substitute())  # type: ignore[union-attr]
            return tensor

        return trees.with_tensors(watched, output)

    def _copies(self, call: Call, site: Site) -> list[tuple[nn.Module, str, Tensor]]:
        made: dict[int, Tensor] = {}
        replacements = []
        for module, name, index in site.copied:
            current = torch_private.own_parameters(module)[name]
            # Otherwise an enclosing module has seen to it, or a unit further in has yet to gather it.
            if isinstance(current, nn.Parameter) and not isinstance(current, DTensor):
                if index not in made:
                    copies = call.copies(index, current)
                    made[index] = (
                        copies[0]
                        if call.rows <= 1
                        else RecordCopies.of(
                            call, copies, frozenset([index]), ParameterView(index, tuple(range(current.ndim)))
                        )
                    )
                replacements.append((module, name, made[index]))
        return replacements

    def _layout(self, call: Call, site: Site, leaves: list[Any], indices: Sequence[int]) -> CallAxes | None:
        """The call's layout, if the plan has one that fits. Otherwise the failure is reported."""
        key = None if site.layout is not None else (call_site(), ranks_of(leaves))
        layout = site.layout or site.layouts.get(key)
        if call.verifying and call.running:
            for index in indices:
                call.touched[index].add((self.module, key))
        if layout is not None and len(layout.inputs) == len(leaves):
            for leaf, role in zip(leaves, layout.inputs, strict=True):
                if role is Kind.IRREGULAR or (
                    isinstance(role, int) and not _holds(leaf, role, call.rows, layout)
                ):
                    break
            else:
                return layout
        call.fail(indices, self.module)
        return None

    def _per_record(self, call: Call, site: Site, args: Any, kwargs: Any) -> Any:
        assert site.per_record is not None

        def forward(*args: Any, **kwargs: Any) -> Any:
            rows, call.rows_in_view = call.rows_in_view, 1
            try:
                return self._with_own_loss(call, site, args, kwargs)
            finally:
                call.rows_in_view = rows

        if call.rows > 1:
            layout = self._layout(
                call, site, trees.leaves((args, kwargs)), [slot[2] for slot in site.per_record]
            )
            if layout is None:
                return self.plain(*args, **kwargs)
            return per_record.run(call, self.module, site.per_record, layout, forward, (args, kwargs))
        copies = per_record.live_copies(call, site.per_record)
        own = [(module, name, copies[index][0]) for module, name, index in site.per_record]
        with torch_private.substituted(own), per_record.without_cudnn(self.module):
            return forward(*args, **kwargs)

    def _by_rule(self, call: Call, site: Site, args: Any, kwargs: Any) -> Any:
        if site.rule is None:
            return self.plain(*args, **kwargs)
        activations = self.positional(args, kwargs)
        if activations is None or not site.rule.accepts(self.module, activations):
            return self.plain(*args, **kwargs)  # The parameters are `RecordCopies`, or the guard objects.
        indices = [index for _, _, index in site.covered]
        layout = self._layout(call, site, activations, indices) if call.rows > 1 else None
        if isinstance(activations[0], head.Targeted):
            if call.rows > 1 and (layout is None or layout.inputs != (0,) or layout.time_first):
                raise head.NotCovered
            weight = torch_private.own_parameters(self.module)["weight"].detach()
            return head.tapped(call, activations[0], weight, indices[0])
        broadcast = layout is not None and not layout.has_records
        sources = frozenset(indices).union(*(a.sources for a in activations if isinstance(a, RecordCopies)))
        if broadcast:  # The same input for every record: repeat it, so that the backprops stay apart.
            activations = [_repeated(activation, call.rows) for activation in activations]
            args, kwargs, layout = activations, {}, CallAxes((0,) * len(activations), (0,), flat=True)
        if site.rule.autocasts and not isinstance(activations[0], RecordCopies):
            args = activations = [autocast(activations[0]), *activations[1:]]
            kwargs = {}
        detached = [(m, name, torch_private.own_parameters(m)[name].detach()) for m, name, _ in site.covered]

        def compute() -> Tensor:
            with torch_private.substituted(detached):
                return self.plain(*args, **kwargs)

        if call.rows > 1 and layout is None:
            return compute()
        places = [place for place, value in enumerate(activations) if isinstance(value, Tensor)]
        others = [None if isinstance(value, Tensor) else value for value in activations]

        def receive(call: Call, saved: list[Tensor], backprop: Tensor) -> None:
            inputs: list[Any] = list(others)
            for place, tensor in zip(places, saved, strict=True):
                inputs[place] = tensor
            if site.split is not None:
                inputs[0] = tensor_parallel.localised(inputs[0], site.split.inputs)
                backprop = tensor_parallel.localised(backprop, site.split.backprops)
            self.apply_rule(call, site, layout, inputs, backprop)

        saved = [activations[place] for place in places]
        if site.rule.routes and call.rows:
            products = GroupedProducts(
                call, site, activations[0], time_first=bool(layout and layout.time_first)
            )
            with products:
                routed = compute()
            return routed if products.complete else call.tapped(lambda: routed, saved, receive)
        output = call.tapped(compute, saved, receive)
        return RecordCopies.of(call, output.unflatten(0, (call.rows, -1)), sources) if broadcast else output

    def apply_rule(
        self, call: Call, site: Site, layout: CallAxes | None, inputs: list[Any], backprop: Tensor
    ) -> None:
        """Hand over the forms of one call. Without a layout, all its rows belong to one record."""
        assert site.rule is not None
        if call.rows == 0 or backprop.numel() == 0:
            return
        if layout is not None:
            inputs = [
                layout.records_first(value, role, call.rows) if isinstance(role, int) else value
                for value, role in zip(inputs, layout.inputs, strict=True)
            ]
            backprop = layout.records_first(backprop, layout.outputs[0], call.rows)  # type: ignore[arg-type]
        forms = site.rule.forms(self.module, inputs, backprop)
        rows_each = backprop.shape[0] // call.rows
        for module, name, index in site.covered:
            form = forms.pop(torch_private.own_parameters(module)[name], None)
            if form is not None:
                form = form if rows_each == 1 else grouped(form, rows_each)
                if site.split is not None:
                    form = tensor_parallel.local_form(call.structure.topology, index, form, site.split)
                call.add(index, form)

    def positional(self, args: Any, kwargs: Any) -> list[Any] | None:
        """The call's arguments as a list, or None if some can only be given by name."""
        if not kwargs:
            return list(args)
        bound = inspect.signature(self.plain).bind(*args, **kwargs)
        if bound.kwargs:
            bound.apply_defaults()
        return None if bound.kwargs else list(bound.args)

    def receive_compiled(self, inputs: Tensor, backprop: Tensor) -> None:
        """Backward's side of a call inside a compiled graph."""
        call, site = self.taps.call, self.site
        if call is None or site is None:
            raise PrivacyError(
                "A gradient reached a compiled layer without passing through the model's output. Compute the "
                "loss from what the model returns."
            )
        indices = [index for _, _, index in site.covered]
        layout = self._layout(call, site, [inputs], indices) if call.rows > 1 else None
        if call.wanted and (layout is not None or call.rows == 1):
            with full_precision(backprop.device):  # Copies, because the graph reuses its buffers.
                self.apply_rule(call, site, layout, [inputs.clone()], backprop.clone())


def _entry(tap: Tap) -> Any:
    """What becomes the module's `forward`. In a copy or a pickle of the model, it is the plain one."""
    if tap.replaced is not None:
        partial = functools.partial(_through, tap)
        vars(partial).update(tap=partial, replaced=tap.replaced, __wrapped__=tap.replaced, __name__="forward")
        return partial

    # A method, because torch.compile would tie each graph to any other callable's identity.
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return tap.run(args, kwargs) if self is tap.module else type(self).forward(self, *args, **kwargs)

    vars(forward).update(tap=forward, replaced=None, __wrapped__=type(tap.module).forward)
    return types.MethodType(forward, tap.module)


def _through(target: Any, *args: Any, **kwargs: Any) -> Any:
    """Pickled models name this function."""
    return target.run(args, kwargs) if isinstance(target, Tap) else target(*args, **kwargs)


def _holds(leaf: Any, dim: int, rows: int, layout: CallAxes) -> bool:
    if not isinstance(leaf, Tensor) or isinstance(leaf, RecordCopies) or leaf.ndim <= dim:
        return False
    return leaf.shape[dim] % rows == 0 if layout.flat else leaf.shape[dim] == rows


def _repeated(value: Any, rows: int) -> Any:
    if isinstance(value, RecordCopies):
        return value.copies.flatten(0, 1)
    return value.expand(rows, *value.shape).flatten(0, 1) if isinstance(value, Tensor) else value


class Taps(Switch):
    def __init__(self, modules: list[nn.Module]) -> None:
        super().__init__()
        self.installed: dict[nn.Module, Tap] = {}
        self._modules, self._attributes, self._plan = modules, list(map(vars, modules)), Plan([])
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
        classes: list[Any] = list(map(type, self._modules))
        own = map(dict.get, self._attributes, itertools.repeat("forward"))
        return [*own, *classes, *(kind.forward for kind in dict.fromkeys(classes))]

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
