"""Writes reference.md from the docstrings: `python -m docs.make_reference`."""

import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import docstring_parser

import dpgrad
from dpgrad import hf, lightning
from dpgrad.accounting.auditing import Audit
from dpgrad.checking import CheckResult
from dpgrad.planning import TrainingPlan
from dpgrad.searching import SearchResult
from dpgrad.training.evaluation import Estimate
from dpgrad.training.module import Hooks
from dpgrad.training.update import Update

PAGE = Path(__file__).with_name("reference.md")
_HEAD = """\
# Reference

<!-- Made from the docstrings by `python -m docs.make_reference`. Edit those. -->

Import these names from `dpgrad`, unless a section says otherwise. Results such as `Update` need no import.
`help()` and your editor show the same text. Unknown keyword arguments raise `TypeError`."""

_SECTIONS = {
    "Training": "PrivacyEngine DPOptimizer Update Estimate GradSampleModule PrivacyError lm_loss "
    "declare_rows shard clip_grad_norm_",
    "Choosing settings": "plan TrainingPlan search SearchResult",
    "Testing a model": "check CheckResult ModuleValidator",
    "Accounting": "get_noise_multiplier IAccountant PLDAccountant PRVAccountant RDPAccountant "
    "create_accountant register_accountant audit Audit",
    "Your own layers": "register_grad_sampler register_norm_sampler register_form_sampler norm_grad_sample "
    "OuterForm RowsForm DenseForm",
    "Schedulers": "ExponentialNoise StepNoise LambdaNoise ExponentialGradClip StepGradClip LambdaGradClip",
    "From `dpgrad.hf`": "PrivacyArguments PrivateTrainer PrivateSeq2SeqTrainer PrivateSFTTrainer "
    "PrivateDPOTrainer PrivateRewardTrainer",
    "From `dpgrad.lightning`": "PrivacyCallback",
    "For Opacus scripts": "BatchMemoryManager wrap_data_loader DPDataLoader Hooks FSDP2Wrapper "
    "DifferentiallyPrivateDistributedDataParallel DPLSTM DPGRU DPRNN DPMultiheadAttention",
}
_RESULTS = {
    cls.__name__: cls for cls in (Audit, CheckResult, Estimate, Hooks, SearchResult, TrainingPlan, Update)
}


def public() -> Iterator[tuple[str, str, Any]]:
    """The section, name and value of each public function, class and member, in the page's order."""
    for section, names in _SECTIONS.items():
        home = hf if ".hf" in section else lightning if ".lightning" in section else dpgrad
        for name in names.split():
            value = _RESULTS.get(name) or getattr(home, name)
            yield section, name, value
            if inspect.isclass(value) and value.__name__ == name:
                members = sorted(_members(value), key=lambda pair: _is_inherited(pair[1], name))
                yield from ((section, f"{name}.{key}", member) for key, member in members)


def is_ours(value: Any) -> bool:
    return getattr(value, "fget", value).__module__.startswith("dpgrad")


def _is_inherited(member: Any, class_name: str) -> bool:
    return not getattr(member, "fget", member).__qualname__.startswith(f"{class_name}.")


def _members(cls: type) -> Iterator[tuple[str, Any]]:
    """An override needs no docstring of its own. A framework's hooks are not for users to call."""
    ours = [base for base in cls.__mro__ if is_ours(base)]
    is_adapter = cls.__module__.startswith((hf.__name__, lightning.__name__))
    for key in dict.fromkeys(key for base in ours for key in vars(base) if not key.startswith("_")):
        owners = [base for base in cls.__mro__ if key in vars(base)]
        if is_adapter and not all(map(is_ours, owners)):
            continue
        members = [getattr(vars(base)[key], "__func__", vars(base)[key]) for base in owners]
        if inspect.isfunction(members[0]) or isinstance(members[0], property):
            documented = next((member for member in members if member.__doc__), members[0])
            if len(owners) == 1 or is_ours(documented):
                yield key, documented


def parameters(value: Any) -> list[inspect.Parameter]:
    """Those that a user passes."""
    if isinstance(value, property) or value in _RESULTS.values():
        return []
    function = value.__init__ if inspect.isclass(value) else value
    found = inspect.signature(function).parameters.values() if inspect.isfunction(function) else ()
    return [p.replace(annotation=p.empty) for p in found if p.name not in ("self", "cls", "_engine")]


def parsed(value: Any) -> docstring_parser.Docstring:
    return docstring_parser.parse(value.__doc__ or "", docstring_parser.DocstringStyle.GOOGLE)


def _linked(text: str) -> str:
    return re.sub(r"docs/(([\w-]+\.md)(#[\w-]+)?)", r"[\2](\1)", text)


def _table(head: str, entries: list[docstring_parser.DocstringParam]) -> str:
    """Names that are described alike share a row."""
    rows: dict[str, list[str]] = {}
    for entry in entries:
        rows.setdefault(" ".join(_linked(entry.description or "").split()), []).append(f"`{entry.arg_name}`")
    lines = [f"| {', '.join(names)} | {text} |" for text, names in rows.items()]
    return "\n".join([f"| {head} | Meaning |", "|---|---|", *lines]) if lines else ""


def _entry(name: str, value: Any) -> Iterator[str]:
    doc, given = parsed(value), parameters(value)
    description = _linked((doc.description or "").strip())
    if "." in name and not given:
        yield f"**`{name}{'()' * (not isinstance(value, property))}`**: {description}"
        return
    yield f"{'####' if '.' in name else '###'} {name}"
    if given:
        call = f"{name.rpartition('.')[2]}{inspect.Signature(given)}"
        yield f"```py\n{textwrap.fill(call, 110, subsequent_indent='    ')}\n```"
    yield description
    yield _table("Argument", [entry for entry in doc.params if entry.args[0] == "param"])
    yield _table("Attribute", [entry for entry in doc.params if entry.args[0] == "attribute"])
    if doc.returns:
        yield f"Returns: {doc.returns.description}"
    yield from (f"```pycon\n{example.description}\n```" for example in doc.examples)


def page() -> str:
    parts, first_names = [_HEAD], dict[Any, str]()
    for section, name, value in public():
        if f"## {section}" not in parts:
            parts.append(f"## {section}")
        first = first_names.setdefault(value, name) if is_ours(value) else f"torch.nn.{value.__name__}"
        if first == name:
            parts += _entry(name, value)
        elif "." not in name:
            parts += f"### {name}", f"Another name for `{first}`."
        elif first.partition(".")[0] == name.partition(".")[0]:
            parts.append(f"**`{name}()`**: Another name for `{first}`.")
        elif (inherited := f"Its other methods are as for `{first.partition('.')[0]}`.") != parts[-1]:
            parts.append(inherited)
    return "\n\n".join(filter(None, parts)) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
