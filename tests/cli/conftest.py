import functools

import pytest

from tests.cli.data_files import write


@pytest.fixture
def output(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    return tmp_path / "out"


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    return functools.partial(write, tmp_path_factory.mktemp("files"))
