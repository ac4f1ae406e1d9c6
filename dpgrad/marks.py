"""Where a history lies on a model, its configs and its tensors. None of that needs dpgrad to be loaded.

A history is a link to a live ledger, or the JSON of a privacy state or of a report.
"""

import contextvars
import json
from collections.abc import Collection, Iterable
from typing import Any

KEY = "dpgrad_privacy"  # In a config, and on a tensor of a state dict.
# PEFT keeps this one field's dict as it is, and drops any key of the config that it does not know.
ADAPTER_FIELD = "auto_mapping"
SPENT, _LOADED = "_privacy_spent", "_privacy_loaded"  # On a module.
# The report of the weights that are being saved. Global, because the frameworks' calls lie in between.
saving: contextvars.ContextVar[dict[str, Any] | None] = contextvars.ContextVar("saving", default=None)


class _OfTensors:
    """A state dict shares the model's memory, so its history goes on until it is copied or saved."""

    def __init__(self, histories: list[Any]) -> None:
        self._histories = histories

    def __iter__(self) -> Any:
        return iter(texts_of(self._histories))

    def __reduce__(self) -> tuple[Any, ...]:
        return set, (list(self),)  # One of the few callables that `weights_only` allows.


def _modules_of(model: Any) -> Iterable[Any]:
    return type(model).modules(model)  # Some models have an attribute of that name.


def on(model: Any) -> list[Any]:
    """All of the model's histories."""
    return [*spent_on(model), *brought_by(model)]


def spent_on(model: Any) -> list[Any]:
    """Those of its own training."""
    return list(dict.fromkeys(vars(module)[SPENT] for module in _modules_of(model) if SPENT in vars(module)))


def brought_by(model: Any) -> list[str]:
    """Those that came with weights that it loaded."""
    tables = [vars(module) for module in _modules_of(model)]
    configs = {
        id(config): getattr(config, "__dict__", {}) for t in tables if (config := t.get("config")) is not None
    }
    entries = [table.get(KEY) for table in configs.values()]
    entries += [(getattr(config, ADAPTER_FIELD, None) or {}).get(KEY) for config in adapter_configs(model)]
    loaded = (text for table in tables for text in table.get(_LOADED, ()))
    return list(dict.fromkeys([*map(json.dumps, filter(None, entries)), *loaded]))


def adapter_configs(model: Any) -> list[Any]:
    found = (
        vars(module).get(name) for module in _modules_of(model) for name in ("peft_config", "_peft_config")
    )
    return [config for configs in found if isinstance(configs, dict) for config in configs.values()]


def texts_of(histories: Iterable[Any]) -> list[str]:
    return [history if isinstance(history, str) else history.text() for history in histories]


def keep(model: Any, texts: list[str], outdated: Collection[str] = ()) -> None:
    """In each of its modules, since any may go on without the others."""
    for table in (vars(module) for module in _modules_of(model)):
        table[_LOADED] = tuple(
            dict.fromkeys([*(t for t in table.get(_LOADED, ()) if t not in outdated), *texts])
        )


def is_unmarked(module: Any) -> bool:
    """Whether neither its config nor an earlier `keep` says what it has brought."""
    table = vars(module)
    return _LOADED not in table and KEY not in getattr(table.get("config"), "__dict__", ())


def put_on_tensors(values: Iterable[Any], histories: list[Any]) -> None:
    from torch import Tensor, nn

    mark = _OfTensors(histories)
    for value in values:
        if isinstance(value, Tensor) and not isinstance(value, nn.Parameter):
            vars(value)[KEY] = mark


def on_tensors(values: Iterable[Any]) -> list[str]:
    found = {id(mark): mark for value in values if (mark := getattr(value, "__dict__", {}).get(KEY))}
    return sorted({text for mark in found.values() for text in mark})
