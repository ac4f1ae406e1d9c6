"""Opacus's import lines, with the word replaced."""

import importlib
import inspect
import pkgutil
import subprocess
import sys

import pytest

import dpgrad
from tests.support.ranks import ROOT


def names_of_opacus():
    """Each module's path after `opacus`, with the classes and functions that it defines or exports."""
    import opacus

    paths = [found.name for found in pkgutil.walk_packages(opacus.__path__, "opacus.")]
    for path in ["opacus", *(path for path in paths if not path.startswith("opacus.tests"))]:
        if path == "opacus.lightning":  # It needs the older pytorch_lightning.
            yield ".lightning", {"DPLightningDataModule"}
            continue
        module = importlib.import_module(path)
        own = {
            name
            for name, value in vars(module).items()
            if (inspect.isclass(value) or inspect.isfunction(value)) and value.__module__ == path
            if not name.startswith("_")
        }
        yield path.removeprefix("opacus"), own | (set(getattr(module, "__all__", ())) & vars(module).keys())


def test_each_name_of_opacus_is_ours_or_says_what_to_use():
    found = [(path, name) for path, names in names_of_opacus() for name in names]
    assert len(found) > 200
    for path, name in found:
        for home in {"dpgrad", f"dpgrad{path}"}:
            line, scope = f"from {home} import {name}", {}
            if name in dpgrad.__all__:
                exec(line, scope)
                assert scope[name] is getattr(dpgrad, name), line
            elif name != "utils":
                with pytest.raises(ImportError, match=rf"no `{name}`, as Opacus has\. \w"):
                    exec(line, scope)


@pytest.mark.parametrize(
    ("line", "ours"),
    [
        ("from dpgrad import GaussianAccountant", "PLDAccountant"),
        ("from dpgrad.utils.uniform_sampler import UniformWithReplacementSampler", "DPDataLoader"),
        ("from dpgrad.validators.errors import ShouldReplaceModuleError", "PrivacyError"),
        ("from dpgrad.optimizers import DistributedPerLayerOptimizer", "per_layer"),
        ("from dpgrad.layers import DPLSTMCell", "nn.LSTMCell"),
        ("import dpgrad.accountants as a; a.GaussianAccountant", "PLDAccountant"),
    ],
)
def test_the_error_names_ours(line, ours):
    with pytest.raises((ImportError, AttributeError), match=ours):
        exec(line)


def test_other_names_fail_as_in_any_package():
    assert not hasattr(dpgrad, "GaussianAccountant") and not hasattr(dpgrad.utils, "nothing")
    with pytest.raises(ImportError, match="cannot import name 'nothing'"):
        from dpgrad.validators import nothing  # noqa: F401
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("dpgrad.utils.nothing")


WITHOUT_TORCH = """
import sys, dpgrad
from dpgrad.accountants import RDPAccountant
from dpgrad.utils import batch_memory_manager
assert dpgrad.accountants.utils.get_noise_multiplier is dpgrad.get_noise_multiplier
assert "torch" not in sys.modules
"""


def test_the_paths_work_as_attributes_and_import_no_torch():
    run = subprocess.run([sys.executable, "-c", WITHOUT_TORCH], cwd=ROOT, capture_output=True, text=True)
    assert (run.returncode, run.stderr) == (0, "")
