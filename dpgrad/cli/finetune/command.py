"""`dpgrad finetune`. Flags and data files are refused before torch is imported, which is slow and large."""

import argparse

from dpgrad.cli.finetune.job import RunPlan, under_torchrun
from dpgrad.cli.finetune.planning import planned
from dpgrad.cli.folders import require_temporary_folder
from dpgrad.cli.problems import Problem, require_packages


def run(options: argparse.Namespace) -> None:
    require_packages("finetune", "transformers", "tqdm", "filelock", *(["peft"] if options.lora else []))
    require_temporary_folder()
    plan: RunPlan | Problem
    try:
        plan = planned(options)
    except (Problem, OSError) as error:
        plan = Problem(str(error))
        if not under_torchrun():  # There, the other ranks wait to hear of it.
            raise plan from None
    from dpgrad.cli.finetune.starting import start

    start(plan, options.nproc)
