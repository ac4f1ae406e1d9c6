import subprocess
import sys

import pytest

from tests.support.ranks import ROOT

WITHOUT_EXTRAS = """
import sys
sys.modules.update(dict.fromkeys(["transformers", "peft", "accelerate", "opacus", "dp_accounting"]))
sys.modules.update(dict.fromkeys(["trl", "lightning", "pyarrow", "chardet"]))
import pydoc, torch, dpgrad
from dpgrad import *
assert "make_private" in pydoc.render_doc(dpgrad)
model = dpgrad.GradSampleModule(torch.nn.Linear(2, 1))
model(torch.ones(3, 2)).mean().backward()
print(model.weight.grad_sample.sum().item())
"""


def test_it_works_without_the_extras():
    run = subprocess.run([sys.executable, "-c", WITHOUT_EXTRAS], cwd=ROOT, capture_output=True, text=True)
    assert run.stdout == "6.0\n", run.stderr


UNFINISHED = """
import torch, dpgrad
def private():
    model = torch.nn.Linear(4, 1)
    return dpgrad.PrivacyEngine().make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters()),
        data_loader=torch.utils.data.DataLoader(torch.randn(64, 4), 16),
        noise_multiplier=1.0,
        max_grad_norm=1.0,
    )
updates = private()[1].updates(lambda model, batch: model(batch).mean())
next(updates)
model, optimizer, loader = private()
batches = iter(loader)
model(next(batches)).mean().backward()
optimizer.step()
"""


def test_a_program_may_end_inside_a_pass():
    run = subprocess.run([sys.executable, "-c", UNFINISHED], cwd=ROOT, capture_output=True, text=True)
    assert (run.returncode, run.stderr) == (0, "")


def test_trls_trainers_name_their_extra(monkeypatch):
    from dpgrad import hf

    monkeypatch.setitem(sys.modules, "trl", None)
    with pytest.raises(ImportError, match="`trl` extra"):
        from dpgrad.hf import PrivateSFTTrainer  # noqa: F401
    assert all(getattr(hf, name) for name in hf.__all__)
