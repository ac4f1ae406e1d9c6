"""The reports of a trainer's model: those that it brings, and those that are saved with it."""

import contextlib
import json
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import nn

from dpgrad.accounting.report import REPORT_NAME
from dpgrad.distributed.topology import local_part
from dpgrad.engine import PrivacyEngine, ledger_of
from dpgrad.errors import PrivacyError
from dpgrad.files import replacing
from dpgrad.hf.arguments import PrivacyArguments
from dpgrad.provenance import earlier, pretrained, weights
from dpgrad.training import spending

_OTHER_PEOPLE = "If nobody is in both runs' data, set disjoint_data=True in PrivacyArguments."
_BY_HAND = (
    "If it was tuned privately on any of these people, call trainer.privacy_engine.account_for(folder) "
    "before train(), or epsilon leaves that out."
)


class Start:
    """Has the engine count what the folders and adapters of the `models` say that they have spent.

    The first is the one that trains. Any other shapes its gradients, as DPO's reference does.
    """

    def __init__(self, models: list[nn.Module], engine: PrivacyEngine, privacy: PrivacyArguments) -> None:
        self._model, self._engine, self._privacy = models[0], engine, privacy
        together = nn.ModuleList(models)
        sources: list[Any] = [
            *self._files(pretrained.origins(together)),
            *pretrained.adapter_reports(together),
        ]
        for source in sources:
            try:
                engine.account_for(source, disjoint_data=privacy.disjoint_data)
            except ValueError as error:
                if not privacy.disjoint_data:
                    raise PrivacyError(
                        f"What the starting model has spent is unknown. {error} {_OTHER_PEOPLE}"
                    ) from None
        self._history, self._steps = list(engine.accountant.history), len(engine.accountant)
        if (setup := ledger_of(engine).setup) is None or not self._steps:
            return
        if reason := earlier.other_unit(setup.by_users, privacy.user_ids is not None):
            raise PrivacyError(
                f"The starting model {reason} Give user_ids to both or to none. {_OTHER_PEOPLE}"
            )
        warnings.warn(
            f"The starting model's {REPORT_NAME} has {self._steps} private steps, and this trainer's epsilon "
            f"and target cover them. {_OTHER_PEOPLE}",
            stacklevel=2,
        )

    def _files(self, origins: list[str]) -> Iterator[Path]:
        for origin in origins:
            try:
                if file := pretrained.report_file(origin):
                    yield file
            except pretrained.Unreachable as doubt:
                if not self._privacy.disjoint_data:
                    warnings.warn(f"{doubt} {_BY_HAND}", stacklevel=2)

    def check(self) -> None:
        """Before a training that is not resumed."""
        target, delta = self._privacy.target_epsilon, self._privacy.target_delta
        if self._steps and target and (reason := earlier.used_up(self._history, target, delta)):
            raise PrivacyError(
                f"The starting model {reason} Raise target_epsilon, which covers both runs. {_OTHER_PEOPLE}"
            )
        answered = self._privacy.disjoint_data or len(self._engine.accountant) > self._steps
        known = pretrained.adapter_reports(self._model) or spending.is_tied(self._model)
        if not (answered or known) and _has_trained_adapter(self._model):
            warnings.warn(
                f"The model has a trained adapter, and PEFT does not remember from which folder. {_BY_HAND}",
                stacklevel=2,
            )


def _has_trained_adapter(model: nn.Module) -> bool:
    """A new LoRA adapter is zero, unless its config asks for another start."""
    starts = [getattr(config, "init_lora_weights", None) for config in pretrained.adapter_configs(model)]
    return all(start in (True, "gaussian") for start in starts) and any(
        ".lora_B." in name and not weight.is_meta and bool(local_part(weight.detach()).any())
        for name, weight in model.named_parameters()
    )


@contextlib.contextmanager
def beside_weights(folder: Path, report: dict[str, Any] | None, writer: int) -> Iterator[None]:
    """The report comes first, so that it never lags the weights. Then it names those that the block saved."""
    if report is None:
        yield
        return
    before = _stamps(folder)
    write(folder / REPORT_NAME, json.dumps(report, indent=2), writer)
    yield
    after = _stamps(folder)
    saved = [path for path, stamp in after.items() if stamp != before.get(path)]
    report = report | {"weights": weights.hashes(folder, saved) or None}
    pretrained.note_in_adapters(folder, report, writer)
    write(folder / REPORT_NAME, json.dumps(report, indent=2), writer)


def write(path: Path, text: str, writer: int) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path, writer) as file:
        file.write(f"{text}\n".encode())


def _stamps(folder: Path) -> dict[Path, tuple[int, ...]]:
    found = {path: path.stat() for path in weights.files_in(folder)}
    return {path: (stat.st_ino, stat.st_mtime_ns, stat.st_size) for path, stat in found.items()}
