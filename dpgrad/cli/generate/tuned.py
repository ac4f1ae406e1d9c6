"""What a tuned folder says about its model, without loading that."""

from pathlib import Path
from typing import Any

from dpgrad.accounting.report import read_report
from dpgrad.checkpoint import weights
from dpgrad.cli.finetune.output import KIND, RUN_FILE, saved_run
from dpgrad.cli.folders import REPORT
from dpgrad.cli.generate.flags import KINDS
from dpgrad.cli.problems import Problem, require_packages


class Tuned:
    """`kind` is that of the records to write."""

    def __init__(self, folder: Path, kind: str | None) -> None:
        self.folder = folder
        remedy = "Give the --output of a finished `dpgrad finetune` as --model."
        if not folder.is_dir():
            raise Problem(f"{folder} is not a folder. {remedy}")
        if not (folder / REPORT).is_file():
            raise Problem(f"{folder} has no {REPORT}, so what its model writes has no guarantee. {remedy}")
        try:
            report = read_report(folder / REPORT)
        except ValueError as error:
            raise Problem(str(error)) from None
        self.report_bytes = (folder / REPORT).read_bytes()
        self.guarantee = (
            f"The model has epsilon {report['epsilon']:.3f} at delta {report['delta']:g}: see {REPORT} there."
        )
        self.is_adapter = (folder / "adapter_config.json").is_file()
        if self.is_adapter:
            require_packages("An adapter", "peft")
        elif not (folder / "config.json").is_file():
            raise Problem(f"{folder} holds no model. If its run was stopped, finish that with --resume.")
        if report.get("weights") and (reason := weights.difference(folder, report["weights"])):
            raise Problem(
                f"The weights in {folder} are not those of its {REPORT}: {reason}. Give the folder as it was "
                f"saved. {weights.UNTIE}"
            )
        self._settings = saved_run(folder) if (folder / RUN_FILE).exists() else {}
        self.kind = kind or self._settings.get(KIND)
        if self.kind not in KINDS:
            raise Problem(
                f"{folder} does not say which kind of record its model learned. Give --kind texts, pairs or "
                "conversations."
            )

    def record(self, system: str | None, prompt: str, text: str) -> dict[str, Any]:
        """Under the columns of the private file, so that the same flags read it."""
        if self.kind == "texts":
            return {self._column("text"): text}
        if self.kind == "pairs":
            pair = {self._column("prompt"): prompt, self._column("response"): text}
            return {"system": system} | pair if system else pair
        turns = {"system": system, "user": prompt, "assistant": text}
        messages = [{"role": role, "content": said} for role, said in turns.items() if said]
        if self._settings.get("--prompt-column"):
            return {self._column("prompt"): messages[:-1], self._column("response"): messages[-1:]}
        return {"messages" if self._column("text") == "text" else self._column("text"): messages}

    def _column(self, name: str) -> str:
        return str(self._settings.get(f"--{name}-column") or name)
