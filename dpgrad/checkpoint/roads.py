"""Has torch, transformers and PEFT take a model's history along wherever they take its weights.

A newly built model has no hook of ours when it loads weights, and none of the three has a global one. So this
wraps their methods for the whole process, once each is imported. For a model and a state without a history,
the wrappers change nothing, and import nothing.
"""

import functools
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import wrapt

from dpgrad import marks


def register() -> None:
    _wrap("torch.nn.modules.module", "Module", state_dict=_state_dict, load_state_dict=_load_state_dict)
    _wrap("transformers.modeling_utils", "PreTrainedModel", save_pretrained=_save_pretrained)
    _wrap("peft.peft_model", "PeftModel", save_pretrained=_save_pretrained, load_adapter=_load_adapter)
    _wrap("peft.tuners.tuners_utils", "BaseTuner", merge_and_unload=_merge, merge_adapter=_merge)


def _wrap(module: str, kind: str, **wrappers: Callable[..., Any]) -> None:
    def around(method: Any, wrapper: Callable[..., Any]) -> Any:
        return functools.wraps(method)(lambda *args, **kwargs: wrapper(method, *args, **kwargs))

    def install(imported: Any) -> None:
        cls = getattr(imported, kind)
        for name, wrapper in wrappers.items():
            setattr(cls, name, around(getattr(cls, name), wrapper))

    wrapt.register_post_import_hook(install, module)


def _state_dict(method: Any, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    state = method(model, *args, **kwargs)
    # The call for the whole model will see to its parts.
    is_part = args[1:2] not in ((), ("",)) or kwargs.get("prefix")
    if not (is_part or kwargs.get("keep_vars")) and (found := marks.on(model)):
        marks.put_on_tensors(state.values(), found)
    return state


def _load_state_dict(method: Any, model: Any, /, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
    """The history comes first, as a load that fails may have copied some weights."""
    _take(model, marks.on_tensors(state_dict.values()) if isinstance(state_dict, Mapping) else [])
    return method(model, state_dict, *args, **kwargs)


def _take(model: Any, texts: list[str]) -> None:
    if texts:
        from dpgrad.checkpoint import carried

        carried.load(model, texts)


def _load_adapter(
    method: Any, model: Any, /, model_id: Any, adapter_name: str, *args: Any, **kwargs: Any
) -> Any:
    """PEFT reads no config for an adapter that the model has already."""
    file = Path(model_id, kwargs.get("subfolder") or "", "adapter_config.json")
    if adapter_name in model.peft_config and file.is_file():
        report = (json.loads(file.read_bytes()).get(marks.ADAPTER_FIELD) or {}).get(marks.KEY)
        if report and json.dumps(report) not in marks.brought_by(model):
            _take(model, [json.dumps(report)])
    return method(model, model_id, adapter_name, *args, **kwargs)


def _save_pretrained(method: Any, model: Any, /, save_directory: Any, *args: Any, **kwargs: Any) -> Any:
    if marks.saving.get() is None:
        _take(model, marks.on_tensors((kwargs.get("state_dict") or {}).values()))
    if not (marks.on(model) or marks.saving.get()):
        return method(model, save_directory, *args, **kwargs)
    from dpgrad.checkpoint import folders

    with folders.saving_pretrained(model, save_directory, writes=kwargs.get("is_main_process", True)):
        return method(model, save_directory, *args, **kwargs)


def _merge(method: Any, tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The adapter's config may go, and its history stays in the base's weights."""
    if found := marks.on(tuner):
        marks.keep(tuner.model, marks.texts_of(found))
    return method(tuner, *args, **kwargs)
