"""The reports of a trainer's model: those that it brings, and those in its output folder."""

import json
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from accelerate import PartialState
from accelerate.utils import broadcast_object_list
from torch import nn

from dpgrad import marks
from dpgrad.checkpoint import carried, earlier, folders, pretrained
from dpgrad.distributed.topology import local_part
from dpgrad.engine import PrivacyEngine, ledger_of
from dpgrad.errors import PrivacyError
from dpgrad.hf.arguments import PrivacyArguments
from dpgrad.training import privacy_state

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
        brought = list(map(json.loads, marks.brought_by(together)))
        self._reports += self._read([*self._files(origins), *filter(_is_report, brought)])
        self._origins.update(origins)
        known = len(self._engine.accountant)
        for report in self._reports:
            if disjoint or not earlier.is_left_out(report, self._reports):
                self._engine.account_for(report, disjoint_data=disjoint)
                self._brought.account_for(report, disjoint_data=disjoint)
        for engine in (self._engine, self._brought):
            engine.account_for(together, disjoint_data=disjoint)
        if (setup := ledger_of(self._engine).setup) is None or len(self._engine.accountant) == known:
            return
        if reason := earlier.other_unit(setup.by_users, self._privacy.user_ids is not None):
            raise PrivacyError(
                f"The starting model {reason} Give user_ids to both or to none. {_OTHER_PEOPLE}"
            )
        warnings.warn(
            f"The starting model's history has {len(self._brought.accountant)} private steps, and this "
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

    def count_folder(self, folder: Path, model: nn.Module, delta: float) -> None:
        """Its report will have to cover the weights that it holds already. The first rank looks."""
        found: list[Any] = [None]
        if PartialState().is_main_process:
            try:
                found = [folders.spent_in(folder, model)]
            except ValueError as error:
                found = [f"output_dir cannot be used. {error}"]
        if isinstance((found := broadcast_object_list(found))[0], str):
            raise PrivacyError(found[0])
        ledger, target = ledger_of(self._engine), self._privacy.target_epsilon
        trial = carried.joined([privacy_state.decoded(privacy_state.encoded(ledger, None))[0]])
        if not (steps := trial.inherit(found[0])):
            return
        other = (
            f"{folder} holds weights with {steps} private steps of another run, or from after this checkpoint"
        )
        remedy = "Give another output_dir, or delete those weights if they were never shared."
        if target and (reason := earlier.used_up(trial.history, target, delta, self._engine.accountant)):
            raise PrivacyError(f"{other}, and so {reason} {remedy}")
        ledger.inherit(found[0])
        warnings.warn(f"{other}, and this trainer's epsilon and target cover them. {remedy}", stacklevel=2)

    def check(self, model: nn.Module, delta: float) -> None:
        """Before a training that is not resumed."""
        target, brought = self._privacy.target_epsilon, self._brought.accountant.history
        if target and (reason := earlier.used_up(brought, target, delta, self._engine.accountant)):
            raise PrivacyError(
                f"The starting model {reason} Raise target_epsilon, which covers both runs. {_OTHER_PEOPLE}"
            )
        by_hand = len(self._engine.accountant) > len(self._brought.accountant)
        known = marks.on(model)
        if not (self._privacy.disjoint_data or by_hand or known) and _has_trained_adapter(model):
            warnings.warn(
                f"The model has a trained adapter, and PEFT does not remember from which folder. {_BY_HAND}",
                stacklevel=2,
            )


def _is_report(fields: dict[str, Any]) -> bool:
    return not carried.is_state(fields)


def _has_trained_adapter(model: nn.Module) -> bool:
    """A new LoRA adapter is zero, unless its config asks for another start."""
    starts = [getattr(config, "init_lora_weights", None) for config in marks.adapter_configs(model)]
    return all(start in (True, "gaussian") for start in starts) and any(
        ".lora_B." in name and not weight.is_meta and bool(local_part(weight.detach()).any())
        for name, weight in model.named_parameters()
    )
