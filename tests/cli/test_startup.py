"""What a fresh process imports, and that released programs find every name in one."""

import json
import subprocess
import sys

from tests.support.ranks import ROOT

# Each case runs in a fork of a process that has imported the slow libraries, and nothing of dpgrad.
IN_FORKS = """
import os, sys, traceback
import torch, torch._dynamo, torch.distributed.fsdp, scipy.special
for case in sys.argv[1:]:
    if os.fork() == 0:
        try:
            exec(case)
        except BaseException:
            print(case, traceback.format_exc(), flush=True)
        os._exit(0)
    os.wait()
"""


def python(*arguments):
    return subprocess.run(
        [sys.executable, "-c", *map(str, arguments)], cwd=ROOT, capture_output=True, text=True
    )


def test_released_programs_work_whatever_they_import_first():
    load = "torch.load('tests/fixtures/release_3edbcde/{}.pt', weights_only=False)".format
    cases = [
        "from dpgrad import *; import dpgrad; assert {*dpgrad.__all__} <= {*dir()}",
        "import dpgrad; assert {*dpgrad.__all__} <= {*dir(dpgrad)} and not hasattr(dpgrad, 'nothing')",
        "import dpgrad; dpgrad.lightning.PrivacyCallback",
        f"{load('inner_model')}",
        "from dpgrad.layers.registry import rule_for; assert rule_for(torch.nn.Linear(2, 2))",
        f"assert {load('engine')}.report()['steps'] == 3",
        f"import dpgrad; {load('handle')}",
        f"{load('model')}(torch.ones(2, 3).double()).mean().backward()",
    ]
    run = python(IN_FORKS, *cases)
    assert (run.returncode, run.stdout) == (0, ""), run.stderr


COMMAND = """
import contextlib, resource, sys
resource.setrlimit(resource.RLIMIT_AS, (512 << 20, 512 << 20))
from dpgrad.cli import main
for line in sys.argv[1:]:
    with contextlib.suppress(SystemExit):
        main(line.split())
print("Imported:", *sorted({"torch", "scipy", "numpy", "transformers"} & sys.modules.keys()))
"""


def test_help_imports_nothing_slow():
    run = python(
        COMMAND, *(f"{name} --help" for name in ("", "finetune", "generate", "plan", "epsilon", "calibrate"))
    )
    assert run.stdout.count("usage: dpgrad") == 6 and run.stdout.endswith("Imported:\n"), run.stderr


def test_a_huge_record_is_refused_in_little_memory(tmp_path):
    (tmp_path / "huge.jsonl").write_text(json.dumps({"text": "a b " * (45 << 18)}))
    run = python(COMMAND, f"finetune --data {tmp_path / 'huge.jsonl'} --output {tmp_path / 'out'}")
    (line,) = run.stderr.splitlines()
    assert "characters" in line and "memory" not in line.replace(str(tmp_path), "")
    assert run.stdout == "Imported:\n"
