"""Where a Hugging Face model says that it came from, and the reports that lie there.

A whole model remembers its folder or id. An adapter does not, so its config carries a copy of its report.
"""

import contextlib
import json
import os
from pathlib import Path
from typing import Any

from dpgrad import files
from dpgrad.accounting.report import REPORT_NAME

# PEFT keeps this one field's dict as it is, and drops any key of the config that it does not know.
_FIELD, _KEY = "auto_mapping", "dpgrad_privacy"


class Unreachable(Exception):
    """It is not known whether a model has a report."""


def origins(model: Any) -> list[str]:
    """The folders or ids from which the model and its parts were loaded."""
    names = (vars(module).get("name_or_path") for module in model.modules())
    return list(dict.fromkeys(str(name) for name in names if name))


def name_of(model: Any) -> str:
    """For a report. Of a folder it has only the last part, since a path says things about its machine."""
    for origin in origins(model):
        return Path(origin).resolve().name if os.path.isabs(origin) or os.path.isdir(origin) else origin
    return type(model).__name__.removeprefix("FSDP")


def report_file(origin: str) -> Path | None:
    if os.path.isdir(origin):
        if os.path.lexists(path := Path(origin, REPORT_NAME)):
            return path
        if inner := next(Path(origin).glob(f"*/{REPORT_NAME}"), None):  # `subfolder=` is not remembered.
            raise Unreachable(f"{origin} has no {REPORT_NAME}, but the model may be that in {inner.parent}.")
        return None
    from huggingface_hub import errors, hf_hub_download, list_repo_files, try_to_load_from_cache

    try:
        return Path(hf_hub_download(origin, REPORT_NAME))
    except errors.HFValidationError:
        reason = "that folder is gone"
    except Exception as error:  # Its HTTP client has types of its own.
        if try_to_load_from_cache(origin, REPORT_NAME) is not None:  # The cache knows that it has none.
            return None
        if isinstance(error, errors.RemoteEntryNotFoundError):
            return None
        with contextlib.suppress(Exception):  # A mirror's 404 may stand for the file or for the repository.
            if REPORT_NAME not in list_repo_files(origin):
                return None
        reason = "it is no folder, and the Hub gave no answer on it"
    raise Unreachable(f"Whether {origin} has a {REPORT_NAME} is unknown: {reason}.")


def adapter_configs(model: Any) -> list[Any]:
    found = (vars(module).get("peft_config") for module in model.modules())
    return [config for configs in found if isinstance(configs, dict) for config in configs.values()]


def adapter_reports(model: Any) -> list[dict[str, Any]]:
    fields = (getattr(config, _FIELD, None) or {} for config in adapter_configs(model))
    return [field[_KEY] for field in fields if _KEY in field]


def forget_adapter_reports(model: Any) -> None:
    """Training outdates them, and PEFT would save them again with the new weights."""
    for config in adapter_configs(model):
        if _KEY in (field := getattr(config, _FIELD, None) or {}):
            setattr(config, _FIELD, {key: value for key, value in field.items() if key != _KEY} or None)


def note_in_adapters(folder: Path, report: dict[str, Any], writer: int = 0) -> None:
    """Copy the report into the config of each adapter whose weights it names."""
    for name in report["weights"] or ():
        path = folder / name
        if path.stem == "adapter_model" and (file := path.with_name("adapter_config.json")).is_file():
            config = json.loads(file.read_bytes())
            config[_FIELD] = {**(config.get(_FIELD) or {}), _KEY: report}
            with files.replacing(file, writer) as stream:
                stream.write(json.dumps(config, indent=2).encode())
