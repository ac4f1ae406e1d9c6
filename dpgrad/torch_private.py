"""Every use of others' private interfaces. tests/test_torch_private.py pins each one's behaviour."""

import contextlib
import functools
import itertools
import operator
import pkgutil
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd import forward_ad

from dpgrad.errors import PrivacyError


def changed(what: str) -> str:
    return (
        f"torch {torch.__version__} has changed {what}, on which dpgrad's checks rest. Upgrade dpgrad, "
        "or install a torch from 2.11 to 2.13."
    )


def _found(name: str) -> Any:
    """What a newer torch lacks fails when it is used, and not when dpgrad is imported."""

    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise PrivacyError(changed(f"`{name}`"))

    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        is_class = name.rpartition(":")[2].lstrip("_")[0].isupper()
        return type("Missing", (), {"__enter__": refuse}) if is_class else refuse


BatchNorm = _found("torch.nn.modules.batchnorm:_BatchNorm")
# Sees each operator below autograd, after functions have been taken apart.
DispatchMode = _found("torch.utils._python_dispatch:TorchDispatchMode")
# Meanwhile no such mode sees anything.
without_dispatch_modes = _found("torch.utils._python_dispatch:_disable_current_modes")
# Meanwhile torch computes with real values, even while a step is simulated on fake tensors.
real_tensors = _found("torch._subclasses.fake_tensor:unset_fake_temporarily")

# What is asked for every layer of every step is no function of ours, as calling one would take longer.
# The module's live table of parameters, which accepts plain tensors too; and those of its other members.
own_parameters: Callable[[nn.Module], dict[str, Any]] = operator.attrgetter("_parameters")
own_buffers: Callable[[nn.Module], dict[str, Any]] = operator.attrgetter("_buffers")
own_modules: Callable[[nn.Module], dict[str, Any]] = operator.attrgetter("_modules")
# The same from a module's `vars`, which takes half the time.
parameters_in: Callable[[dict[str, Any]], dict[str, Any]] = operator.itemgetter("_parameters")
modules_in: Callable[[dict[str, Any]], dict[str, Any]] = operator.itemgetter("_modules")
# How often the tensor was changed in place.
version: Callable[[Tensor], int] = operator.attrgetter("_version")
# Another for each backward pass, and -1 outside them.
backward_number: Callable[[], int] = _found("torch._C:_current_graph_task_id")
# Whether the current backward pass was started with `retain_graph=True`.
keeps_graph: Callable[[], bool] = _found("torch._C:_autograd._get_current_graph_task_keep_graph")
# Whether autocast is on for any kind of device.
autocasts_anywhere: Callable[[], bool] = _found("torch._C:_is_any_autocast_enabled")
# The two functions with which autograd would now pack and unpack a tensor that it saves, if any.
saving_hooks: Callable[[], Any] = functools.partial(
    _found("torch._C:_autograd._top_saved_tensors_default_hooks"), True
)


@contextlib.contextmanager
def substituted(replacements: Iterable[tuple[nn.Module, str, Tensor]]) -> Iterator[None]:
    """Let modules see other tensors in the place of their parameters."""
    originals = []
    try:
        for module, name, tensor in replacements:
            table = own_parameters(module)
            originals.append((table, name, table[name], tensor))
            table[name] = tensor
        yield
    finally:
        for table, name, original, tensor in reversed(originals):
            if table[name] is tensor:  # FSDP2 may have put its own there meanwhile.
                table[name] = original


def in_backward() -> bool:
    return backward_number() != -1


def accumulates() -> bool:
    """Whether the current backward pass fills `.grad` everywhere, unlike `autograd.grad` or `inputs=`."""
    return bool(torch.autograd._is_checkpoint_valid())


def running_node() -> Any:
    """The autograd node that backward is at, also within its hooks."""
    return torch._C._current_autograd_node()


def is_reentrant_checkpoint(node: Any) -> bool:
    return bool(node.name() == "CheckpointFunctionBackward")


def without_subclass_dispatch() -> contextlib.AbstractContextManager[Any]:
    return torch._C.DisableTorchFunctionSubclass()


@functools.lru_cache(16)
def body_of(function: Callable[..., Any]) -> Callable[..., Any]:
    """A function of `torch.nn.functional` that skips its own override check, so its inner calls show."""
    scope = {
        **function.__globals__,
        **dict.fromkeys(("has_torch_function", "has_torch_function_unary"), lambda _: False),
    }
    return types.FunctionType(function.__code__, scope, function.__name__, function.__defaults__)


def fsdp_groups(module: nn.Module) -> list[tuple[Any, list[nn.Parameter]]]:
    """The data-parallel mesh and the sharded parameters of each group that a resharded FSDP2 unit manages.

    They are read from their modules, as FSDP2 notices only in its first forward pass that one was replaced.
    """
    state: Any = module._get_fsdp_state()  # type: ignore[operator]
    groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
    homes = [(g.mesh_info.mesh, [p._module_info for p in g.fsdp_params]) for g in groups if g is not None]
    return [(mesh, [getattr(home.module, home.param_name) for home in members]) for mesh, members in homes]


@contextlib.contextmanager
def prefetching_in_backward(units: Sequence[Any]) -> Iterator[None]:
    """Meanwhile each FSDP2 unit gathers the next ahead, unless the user has chosen what it gathers."""
    with contextlib.ExitStack() as stack:
        for unit, following in itertools.pairwise(units):
            if not unit._get_fsdp_state()._states_to_backward_prefetch:
                unit.set_modules_to_backward_prefetch([following])
                stack.callback(unit.set_modules_to_backward_prefetch, [])
        yield


def mesh_names(mesh: Any) -> tuple[str, ...]:
    """The names of the dimensions that have several ranks, in the mesh that `mesh` was sliced from."""
    root = mesh._get_root_mesh()
    return tuple(name for dim, name in enumerate(root.mesh_dim_names or ()) if root.size(dim) > 1)


def after_backward(callback: Callable[[], None]) -> None:
    """Call `callback` when the current backward pass ends."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def in_context_parallel() -> bool:
    """Whether `context_parallel` has put its own attention in the place of torch's."""
    attention = torch.nn.functional.scaled_dot_product_attention
    return "context_parallel" in getattr(getattr(attention, "__code__", None), "co_filename", "")


def without_torch_function() -> contextlib.AbstractContextManager[Any]:
    """Neither modes nor subclasses see the operations."""
    return torch._C.DisableTorchFunction()


@contextlib.contextmanager
def without_function_modes() -> Iterator[None]:
    """The modes that are on now see nothing. One that is entered meanwhile works."""
    with contextlib.ExitStack() as stack:
        while torch._C._len_torch_function_stack():
            stack.enter_context(torch.overrides._pop_mode_temporarily())
        yield


def own_matmul_precision(backend: str) -> str:
    """What was set for this backend's products themselves. The public getter adds what they inherit."""
    get, put = torch._C._get_fp32_precision_getter, torch._C._set_fp32_precision_setter
    with contextlib.ExitStack() as stack:
        for level in ("generic", backend):
            stack.callback(put, level, "all", get(level, "all"))
            put(level, "all", "none")
        return get(backend, "matmul")


def is_transforming() -> bool:
    """Whether forward-mode differentiation or `torch.func` is at work."""
    return forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()


def is_plain_autograd() -> bool:
    """False under those, and under checkpointing and offloading."""
    return saving_hooks() is None and not is_transforming()


def node_that_filled(tensor: Tensor) -> tuple[Any, bool]:
    """The node whose first gradient is the tensor's, even if that is changed in place later. Or None.

    A change in place bypasses a view's own node. So that of its base serves, if the two hold the same values.
    The second result says whether it is a base's, whose gradient has another shape.
    """
    base = tensor._base
    if base is None:
        return tensor.grad_fn if tensor.output_nr == 0 else None, False
    same = base.numel() == tensor.numel() and base.is_contiguous() and tensor.is_contiguous()
    return base.grad_fn if same and base.output_nr == 0 else None, True


def stream_of(tensor: Tensor) -> tuple[int, int] | None:
    """The tensor's CUDA device and that device's current stream. The public call takes 20 times as long."""
    index = tensor.get_device() if tensor.is_cuda else -1
    return None if index < 0 else (index, torch._C._cuda_getCurrentRawStream(index))


def gloo_beside(group: Any, device: torch.device, name: str) -> Any:
    """New gloo connections between the ranks of `group`, with its timeout. No other rank takes part."""
    options = getattr(group._get_backend(device), "options", None)
    timeout = getattr(options, "_timeout", dist.default_pg_timeout)
    store = dist.PrefixStore(name, dist.distributed_c10d._get_process_group_store(group))
    return dist.ProcessGroupGloo(store, group.rank(), group.size(), timeout)


@contextlib.contextmanager
def gloo_with_one_thread() -> Iterator[None]:
    """A gloo group that is made meanwhile runs its collectives in one thread, and not in two.

    Each thread writes the name of the collective that it has finished to one string, without a lock. With a
    name too long to lie in the string itself, as that of `DTensor`'s gather is, two can corrupt the heap.
    """
    c10d: Any = dist.distributed_c10d
    gloo = c10d.ProcessGroupGloo

    class StandIn(type):
        def __instancecheck__(cls, instance: Any) -> bool:
            return isinstance(instance, gloo)

        def __call__(cls, store: Any, rank: int, size: int, timeout: Any) -> Any:
            options = gloo(dist.HashStore(), 0, 1, timeout).options  # With the devices that torch chooses.
            options._threads = 1
            return gloo(store, rank, size, options)

    c10d.ProcessGroupGloo = StandIn(gloo.__name__, (), {})
    try:
        yield
    finally:
        c10d.ProcessGroupGloo = gloo


def gloo_barrier(group: Any) -> Any:
    """A barrier, under way, on the group's gloo backend. The public call prefers a GPU's backend."""
    return group._get_backend(torch.device("cpu")).barrier()


@contextlib.contextmanager
def quiet_vmap() -> Iterator[None]:
    """`torch.vmap` does not warn of an operation that it has to loop over."""
    set_warning = torch._C._functorch._set_vmap_fallback_warning_enabled  # type: ignore[attr-defined]
    set_warning(False)
    try:
        yield
    finally:
        set_warning(True)


def leave_out_of_pickles(tensor: Tensor, name: str) -> Callable[[], object]:
    """Keep the tensor's attribute `name` from being saved with it. Calling the result undoes that."""
    attributes = vars(tensor)
    attributes["__getstate__"] = lambda: {
        k: v for k, v in attributes.items() if k not in (name, "__getstate__")
    }
    return lambda: attributes.pop("__getstate__", None)


def put_modes(function_mode: Any, dispatch_mode: Any, *, on: bool) -> None:
    """Put the two at the bottom of this thread's stacks, or take them out. A default device stays lowest."""
    functions = [torch._C._pop_torch_function_stack() for _ in range(torch._C._len_torch_function_stack())]
    functions = [mode for mode in reversed(functions) if mode is not function_mode]
    lowest = bool(functions) and functions[0] is getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)
    for mode in (*functions[:lowest], *[function_mode] * on, *functions[lowest:]):
        torch._C._push_on_torch_function_stack(mode)
    _put_dispatch_mode(dispatch_mode, on=on)


def _put_dispatch_mode(own: Any, *, on: bool) -> bool:
    """The result says whether it was on."""
    modes = [torch._C._pop_torch_dispatch_stack(None) for _ in range(torch._C._len_torch_dispatch_stack())]
    for mode in (*[own] * on, *(mode for mode in reversed(modes) if mode is not own)):
        torch._C._push_on_torch_dispatch_stack(mode)
    return any(mode is own for mode in modes)


@contextlib.contextmanager
def without_mode(dispatch_mode: Any) -> Iterator[None]:
    was_on = _put_dispatch_mode(dispatch_mode, on=False)
    try:
        yield
    finally:
        _put_dispatch_mode(dispatch_mode, on=was_on)


def run_compiled_code_eagerly() -> Callable[[], None]:
    """Until the result is called. The public `set_stance` may not be called from inside compiled code."""
    from torch._dynamo import eval_frame

    earlier, eval_frame._stance = eval_frame._stance, eval_frame.DynamoStance("force_eager")
    own = eval_frame._stance
    return lambda: setattr(
        eval_frame, "_stance", earlier if eval_frame._stance is own else eval_frame._stance
    )


@contextlib.contextmanager
def eagerly() -> Iterator[None]:
    undo = run_compiled_code_eagerly()
    try:
        yield
    finally:
        undo()


def is_compiled(module: nn.Module) -> bool:
    """Whether `torch.compile` made it, or its own `compile` was called."""
    return module._compiled_call_impl is not None or "_orig_mod" in module._modules


def keywords_of_running_call() -> dict[str, Any]:
    """For a global forward pre-hook, which torch gives only the positional arguments."""
    frame: Any = sys._getframe()
    while frame.f_globals.get("__name__") != nn.Module.__module__:
        frame = frame.f_back
    return frame.f_locals["kwargs"]  # type: ignore[no-any-return]


def forward_hooks(module: nn.Module) -> tuple[dict[int, Any], dict[int, Any]]:
    """The module's live tables of forward hooks."""
    return module._forward_pre_hooks, module._forward_hooks


def gradient_hooks(parameter: Tensor) -> list[Any]:
    hooks = parameter._backward_hooks, parameter._post_accumulate_grad_hooks
    return [hook for table in hooks if table for hook in table.values()] if any(hooks) else []


def autograd_nodes_so_far() -> int:
    """How many this thread has made."""
    return int(torch._C._autograd._get_sequence_nr())  # type: ignore[attr-defined]


def is_operator(func: Any) -> bool:
    return isinstance(func, torch._ops.OpOverload)


def is_transformed(tensor: Tensor) -> bool:
    """Whether it is one of the wrappers of `torch.vmap` and `torch.func`."""
    return bool(torch._C._functorch.is_functorch_wrapped_tensor(tensor))


def recover(units: Sequence[Any]) -> None:
    """After an exception in a pass, make FSDP2's units ready for the next. torch 2.11 has no such call."""
    for unit in units:
        state = unit._get_fsdp_state()
        if hasattr(unit, "reset_iter_state"):
            unit.reset_iter_state() if state._is_root else None
            continue
        state._state_ctx.iter_forward_root, state._state_ctx.post_backward_final_callback_queued = None, False
        state._training_state = type(state._training_state).IDLE
        if (group := state._fsdp_param_group) is not None:
            group._training_state = state._training_state
            group._post_forward_indices.clear()
        unit.reshard()


def mersenne_state(words: Any) -> Tensor:
    """A state for a CPU's generator, from 624 words of 32 bits. `manual_seed` takes only one such word."""
    with real_tensors():
        state = torch.Generator().manual_seed(0).get_state()
        state.numpy()[24 : 24 + 8 * 624].view("uint64")[:] = words
    return state


def let_compiled_backward_repeat() -> None:
    """A graph that is compiled from now on does not write into the tensors that it saved.

    It stays so for the process, because torch compiles a backward graph when that first runs, and again
    later.
    """
    from torch._functorch import config

    config.donated_buffer = False


def is_view_of(tensor: Tensor, other: Tensor) -> bool:
    """Whether the two share their storage."""
    return bool(torch._C._is_alias_of(tensor, other))  # type: ignore[attr-defined]


def base_of(tensor: Tensor) -> Tensor | None:
    """The tensor that this one is a view of."""
    return tensor._base


def schema_of(operator: Any) -> tuple[str, dict[str, Any], list[str]]:
    """An operator's name, its parameters with their defaults, and those of them that it writes to."""
    arguments = operator._schema.arguments
    written = [a.name for a in arguments if a.alias_info is not None and a.alias_info.is_write]
    return operator.overloadpacket.__name__, {a.name: a.default_value for a in arguments}, written


def types_of(operator: Any) -> dict[str, str]:
    """Those of an operator's parameters, by name, as in "List[int]"."""
    return {argument.name: str(argument.type) for argument in operator._schema.arguments}


def experts_gate(module: Any) -> Callable[[Tensor], Tensor] | None:
    """What all of transformers' implementations of experts call between the two projections."""
    return getattr(module, "_apply_gate", None)


def is_ddp_sink(node: Any) -> bool:
    """With `find_unused_parameters` or `static_graph`, DDP passes the outputs through this identity."""
    return bool(node.name() == "_DDPSinkBackward")


def set_step_skipped(optimizer: Any, skipped: bool) -> None:
    """What Accelerate's optimizer answers to `step_was_skipped`."""
    optimizer._is_overflow = skipped


def wrap_training_loader(trainer: Any, wrap: Callable[[Any], Any]) -> Callable[[], object]:
    """Lightning trains on `wrap(loader)`, wherever the loader comes from. Calling the result undoes that."""
    source = trainer.fit_loop._data_source
    given = source.dataloader
    source.dataloader = lambda: wrap(given())
    return lambda: vars(source).pop("dataloader", None)


def transferred(trainer: Any, batch: Any) -> Any:
    """The batch as Lightning hands it to `training_step`: converted, moved, and through the user's hooks."""
    batch = trainer.lightning_module._on_before_batch_transfer(trainer.precision_plugin.convert_input(batch))
    return trainer.strategy.batch_to_device(batch)


def training_results(trainer: Any) -> Any:
    """Its `log(hook, name, ...)` gets all that Lightning logs during training, and nothing of validation."""
    return trainer.fit_loop.epoch_loop._results


def writes_logs_now(trainer: Any) -> bool:
    return bool(trainer._logger_connector.should_update_logs)


def ddp_options(strategy: Any) -> tuple[str, bool]:
    """How Lightning's `DDPStrategy` starts its processes, and whether it has a communication hook."""
    return strategy._start_method, strategy._ddp_comm_hook is not None


def detects_anomalies(trainer: Any) -> bool:
    return bool(trainer._detect_anomaly)


def has_compiled_steps(module: Any) -> bool:
    """Whether a LightningModule came to its Trainer through `torch.compile`."""
    return module._compiler_ctx is not None


@contextlib.contextmanager
def with_loss_function(model: Any, function: Callable[..., Tensor]) -> Iterator[None]:
    """A transformers model's public setter cannot be undone."""
    own = vars(model).get("_loss_function")
    model.loss_function = function
    try:
        yield
    finally:
        vars(model).pop("_loss_function") if own is None else setattr(model, "loss_function", own)
