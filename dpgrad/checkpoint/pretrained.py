"""Where a Hugging Face model says that it came from, and the reports that lie there."""

import contextlib
import json
import os
from pathlib import Path
from typing import Any

from dpgrad import files
from dpgrad.accounting.report import REPORT_NAME
from dpgrad.marks import ADAPTER_FIELD, KEY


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


def note_in_adapters(saved: list[Path], report: dict[str, Any], writer: int = 0) -> None:
    """Copy the report into the config of each adapter among the `saved` weights."""
    for path in saved:
        if path.stem == "adapter_model" and (file := path.with_name("adapter_config.json")).is_file():
            config = json.loads(file.read_bytes())
            config[ADAPTER_FIELD] = {**(config.get(ADAPTER_FIELD) or {}), KEY: report}
            with files.replacing(file, writer) as stream:
                stream.write(json.dumps(config, indent=2).encode())
