"""What a checkpoint holds, and loading one so that it changes everything or nothing."""

import copy
import warnings
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from dpgrad.accounting.history import checked as checked_history
from dpgrad.checkpoint import carried, disk
from dpgrad.checkpoint.disk import FileLike
from dpgrad.distributed.storage import Storage
from dpgrad.errors import PrivacyError
from dpgrad.mechanism.ledger import Ledger, Spent
from dpgrad.training import privacy_state, spending
from dpgrad.training.module import GradSampleModule
from dpgrad.training.opacus_keys import torch_keys
from dpgrad.training.optimizer import DPOptimizer, optimizer_of, run_behind
from dpgrad.training.saved_state import progress_of

FORMAT_VERSION = 1
_VERSION, _PRIVACY, _CLASSES = "dpgrad_format_version", "privacy_state", "dpgrad_classes"
_WEIGHTS, _OPTIMIZER = "module_state_dict", "optimizer_state_dict"
_OPACUS_HISTORY = "privacy_accountant_state_dict"
_WRAPPERS = ("_module.", "_orig_mod.", "module.")


def save(
    ledger: Ledger,
    path: FileLike,
    module: nn.Module,
    parts: dict[str, Any],
    extras: dict[str, Any],
    state_dict_options: dict[str, Any],
    save_options: dict[str, Any],
) -> None:
    """`parts` has the optimizer and the schedulers, by the names of the engine's arguments."""
    module, given = _own(ledger, module, parts)
    ranks = Storage(module)
    optimizer = given.get("optimizer")
    progress = progress_of(run_behind(optimizer)) if isinstance(optimizer, DPOptimizer) else None
    carried.inherit(ledger, module)
    # A dict that load_checkpoint returned may be passed on: nothing of the older state is kept.
    content = {
        key: value
        for key, value in extras.items()
        if not (str(key).startswith("dpgrad_") or (_VERSION in extras and key in _keys(parts)))
    }
    content[_VERSION] = FORMAT_VERSION
    content[_CLASSES] = {name: _class_of(part) for name, part in given.items()}
    content[_WEIGHTS] = module.state_dict(**state_dict_options)
    content.update({f"{name}_state_dict": part.state_dict() for name, part in given.items()})
    content[_PRIVACY] = privacy_state.encoded(ledger, progress)  # Last, so it is never behind the weights.
    disk.write(content, path, ranks, save_options)


def load(
    ledger: Ledger,
    path: FileLike,
    module: nn.Module,
    parts: dict[str, Any],
    state_dict_options: dict[str, Any],
    load_options: dict[str, Any],
) -> dict[str, Any]:
    module, given = _own(ledger, module, parts)
    if unknown := state_dict_options.keys() - {"strict", "assign"}:
        raise TypeError(f"module_load_dict_kwargs takes strict and assign, but has {min(unknown)!r}.")
    ranks = Storage(module)

    def checked() -> tuple[dict[str, Any], Spent]:
        content, shards = disk.read(path, load_options)
        ledger.require_joinable(spent := _spent(content))
        weights = module.state_dict()
        content[_WEIGHTS] = torch_keys(_renamed(content[_WEIGHTS], weights), module)
        _check_weights(content[_WEIGHTS], weights, strict=state_dict_options.get("strict", True))
        homes: dict[tuple[Any, ...], Any] = {(_WEIGHTS, name): value for name, value in weights.items()}
        for name, part in given.items():
            if state := content.get(f"{name}_state_dict"):
                _check_class(name, part, content.get(_CLASSES, {}).get(name))
                parameters = parameters_of(state, part) if name == "optimizer" else {}
                homes.update({(_OPTIMIZER, "state", key): value for key, value in parameters.items()})
        return disk.with_shards(content, shards, homes), spent

    content, spent = ranks.together(checked)
    for name in parts:
        if name in given and not content.get(f"{name}_state_dict"):
            warnings.warn(f"The checkpoint has no state for the {name}, which stays as it is.", stacklevel=3)
    _load_parts(given, content)
    ledger.join(spent)  # Before the weights, so that it is never behind them.
    carried.inherit(ledger, module)
    spending.tie(module, ledger)
    if _VERSION not in content and isinstance(optimizer := given.get("optimizer"), DPOptimizer):
        optimizer.steps = sum(steps for _, _, steps in spent.history or [])
    module.load_state_dict(content[_WEIGHTS], **state_dict_options)
    return content


def _load_parts(given: dict[str, Any], content: dict[str, Any]) -> None:
    """The optimizer comes last: it checks its state before it changes, and the schedulers can be put back."""
    before = []
    try:
        for name, part in sorted(given.items(), key=lambda item: item[0] == "optimizer"):
            if state := content.get(f"{name}_state_dict"):
                if name != "optimizer":
                    before.append((part, copy.deepcopy(part.state_dict())))
                part.load_state_dict(state)
    except Exception:
        for part, state in reversed(before):
            part.load_state_dict(state)
        raise


def _own(ledger: Ledger, module: nn.Module, parts: dict[str, Any]) -> tuple[nn.Module, dict[str, Any]]:
    """The model without its wrappers, and the parts that were given, if this engine accounts for them."""
    if not isinstance(module, nn.Module):
        raise TypeError(f"module must be a torch.nn.Module, but is a {type(module).__name__}.")
    given = {name: part for name, part in parts.items() if part is not None}
    private = optimizer_of(module)
    if private is not None and given.get("optimizer") is private.original_optimizer:
        given["optimizer"] = private
    for optimizer in (private, given.get("optimizer")):
        if isinstance(optimizer, DPOptimizer) and run_behind(optimizer).ledger is not ledger:
            raise PrivacyError(
                "This engine does not account for the steps of that model or optimizer, so the weights and "
                "the history would not belong together. Use the engine whose make_private returned them."
            )
    while True:
        if isinstance(module, GradSampleModule):
            module = module._module
        elif isinstance(module, DistributedDataParallel):
            module = module.module
        elif "_orig_mod" in dict(module.named_children()):  # torch.compile
            module = module.get_submodule("_orig_mod")
        else:
            return module, given


def _keys(parts: dict[str, Any]) -> set[str]:
    return {f"{name}_state_dict" for name in parts}


def _spent(content: Any) -> Spent:
    if isinstance(content, dict) and _VERSION in content and content[_VERSION] != FORMAT_VERSION:
        raise ValueError(
            f"The checkpoint has format version {content[_VERSION]}, but this dpgrad reads version "
            f"{FORMAT_VERSION}. Upgrade dpgrad."
        )
    if isinstance(content, dict) and isinstance(content.get(_WEIGHTS), dict):
        if _VERSION in content and _PRIVACY in content:
            return privacy_state.decoded(content[_PRIVACY])[0]
        if isinstance(opacus := content.get(_OPACUS_HISTORY), dict) and "history" in opacus:
            return Spent(checked_history(opacus["history"]))
    raise ValueError(
        "The file is no checkpoint of a PrivacyEngine: it lacks the weights or the privacy history. Load "
        "plain weights with module.load_state_dict."
    )


def _renamed(saved: dict[str, Any], weights: dict[str, Any]) -> dict[str, Any]:
    """Opacus saves the names that its wrappers give."""
    for prefix in _WRAPPERS * 2:
        if saved and not saved.keys() & weights.keys() and all(key.startswith(prefix) for key in saved):
            saved = {key.removeprefix(prefix): value for key, value in saved.items()}
    return saved


def _check_weights(saved: Mapping[str, Any], weights: dict[str, Any], *, strict: bool) -> None:
    faults = []
    if strict:
        faults += [f"it lacks `{name}`" for name in weights if name not in saved]
        faults += [f"the model has no `{name}`" for name in saved if name not in weights]
    for name, weight in weights.items():
        shaped = name in saved and isinstance(weight, Tensor) and not is_lazy(weight)
        if shaped and (shape := _shape(saved[name])) != list(weight.shape):
            faults.append(f"`{name}` has the shape {shape} there and {list(weight.shape)} here")
    if faults:
        more = f", and {len(faults) - 3} more" if len(faults) > 3 else ""
        raise ValueError(
            f"The checkpoint is of another model: {'; '.join(faults[:3])}{more}. Build the model as it was "
            "when it was saved."
        )


def _shape(value: Any) -> list[int] | None:
    if isinstance(value, Tensor):
        return list(value.shape)
    return value["shape"] if disk.is_note(value) else None


def parameters_of(state: dict[str, Any], optimizer: Optimizer) -> dict[Any, Tensor]:
    """The parameter that each entry of the optimizer's state belongs to."""
    saved, own = ([group["params"] for group in gs] for gs in (state["param_groups"], optimizer.param_groups))
    if list(map(len, saved)) != list(map(len, own)):
        raise ValueError(
            f"The checkpoint's optimizer has groups of {list(map(len, saved))} parameters, and this one of "
            f"{list(map(len, own))}. Build it as it was when it was saved."
        )
    return {
        number: parameter
        for numbers, parameters in zip(saved, own, strict=True)
        for number, parameter in zip(numbers, parameters, strict=True)
    }


def _class_of(part: Any) -> str:
    return type(part.original_optimizer if isinstance(part, DPOptimizer) else part).__name__


def _check_class(name: str, part: Any, saved: str | None) -> None:
    if saved not in (None, _class_of(part)):
        raise ValueError(
            f"The checkpoint's {name} is a {saved}, and this one a {_class_of(part)}. Pass the same kind, or "
            "leave it out."
        )
