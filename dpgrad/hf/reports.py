"""The reports of a trainer's model: those that it brings, and those that are saved with it."""

import contextlib
import json
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import nn

from dpgrad.accounting.report import REPORT_NAME
from dpgrad.checkpoint import earlier, pretrained, weights
from dpgrad.distributed.topology import local_part
from dpgrad.engine import PrivacyEngine, ledger_of
from dpgrad.errors import PrivacyError
from dpgrad.files import replacing
from dpgrad.hf.arguments import PrivacyArguments
from dpgrad.training import spending

_OTHER_PEOPLE = "If nobody is in both runs' data, set disjoint_data=True in PrivacyArguments."
_BY_HAND = (
    "If it was tuned privately on any of these people, call trainer.privacy_engine.account_for(folder) "
    "before train(), or epsilon leaves that out."
)


class Start:
    """Has the engine count what a trainer's models say that they have spent."""

    def __init__(self, engine: PrivacyEngine, privacy: PrivacyArguments) -> None:
        self._engine, self._privacy = engine, privacy
        self._origins: set[str] = set()
        self._reports: list[earlier.Report] = []
        self._brought = PrivacyEngine()  # Holds their steps, and none of the trainer's own.

    def count(self, models: list[nn.Module]) -> None:
        """Of the model that trains, and of any that shapes its gradients, as DPO's reference does."""
        together, disjoint = nn.ModuleList(models), self._privacy.disjoint_data
        origins = [origin for origin in pretrained.origins(together) if origin not in self._origins]
        self._reports += self._read([*self._files(origins), *pretrained.adapter_reports(together)])
        self._origins.update(origins)
        known = len(self._engine.accountant)
        for report in self._reports:
            if disjoint or not earlier.is_left_out(report, self._reports):
                self._engine.account_for(report, disjoint_data=disjoint)
                self._brought.account_for(report, disjoint_data=disjoint)
        if (setup := ledger_of(self._engine).setup) is None or len(self._engine.accountant) == known:
            return
        if reason := earlier.other_unit(setup.by_users, self._privacy.user_ids is not None):
            raise PrivacyError(
                f"The starting model {reason} Give user_ids to both or to none. {_OTHER_PEOPLE}"
            )
        warnings.warn(
            f"The starting model's {REPORT_NAME} has {len(self._brought.accountant)} private steps, and this "
            f"trainer's epsilon and target cover them. {_OTHER_PEOPLE}",
            stacklevel=2,
        )

    def _files(self, origins: list[str]) -> Iterator[Path]:
        for origin in origins:
            try:
                if file := pretrained.report_file(origin):
                    yield file
            except pretrained.Unreachable as caveat:
                if not self._privacy.disjoint_data:
                    warnings.warn(f"{caveat} {_BY_HAND}", stacklevel=2)

    def _read(self, sources: list[Any]) -> Iterator[earlier.Report]:
        for source in sources:
            try:
                if (report := earlier.report_at(source)) not in self._reports:
                    yield report
            except ValueError as error:
                if not self._privacy.disjoint_data:
                    raise PrivacyError(
                        f"What the starting model has spent is unknown. {error} {_OTHER_PEOPLE}"
                    ) from None

    def check(self, model: nn.Module) -> None:
        """Before a training that is not resumed."""
        target, delta = self._privacy.target_epsilon, self._privacy.target_delta
        if target and (reason := earlier.used_up(self._brought.accountant.history, target, delta)):
            raise PrivacyError(
                f"The starting model {reason} Raise target_epsilon, which covers both runs. {_OTHER_PEOPLE}"
            )
        by_hand = len(self._engine.accountant) > len(self._brought.accountant)
        known = pretrained.adapter_reports(model) or spending.is_tied(model)
        if not (self._privacy.disjoint_data or by_hand or known) and _has_trained_adapter(model):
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
