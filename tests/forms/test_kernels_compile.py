"""Every kernel compiles for Ampere and Hopper, without a card."""

import json
import os
import subprocess
import sys

import pytest

from tests.support.ranks import ROOT

pytest.importorskip("triton")


@pytest.mark.parametrize(("capability", "shared_bytes"), [(80, 163 << 10), (90, 227 << 10)])
def test_without_spills_and_on_tensor_cores(capability, shared_bytes):
    command = [sys.executable, "-m", "tests.support.cubins", str(capability)]
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    run = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr[-4000:]
    found = json.loads(run.stdout)
    with_products = {"_weighted_sum", "_dense", "_ghost"}
    assert {kernel["name"] for kernel in found} == with_products | {
        "_dense_sum",
        "_affine",
        "_noise",
        "_thin",
        "_routed",
        "_statistics",
        "_deltas",
    }
    assert [k for k in found if k["spilled"] or k["serialised"] or k["shared"] > shared_bytes] == []
    found = [
        kernel for kernel in found if kernel["name"] not in ("_thin", "_routed")
    ]  # They take float32 too.
    assert all(kernel["tensor_cores"] == (kernel["name"] in with_products) for kernel in found)
