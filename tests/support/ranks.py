"""Runs a function on several CPU ranks, with gloo on loopback."""

import datetime
import faulthandler
import importlib
import multiprocessing
import os
import re
import secrets
import sys
import tempfile
import traceback
from pathlib import Path

from tests.support.keys import KEY_BYTES, seeded_keys

ROOT = Path(__file__).parents[2]
_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"

# Each rank is forked from a process that has done the imports, which take longer than most tests.
_processes = multiprocessing.get_context("forkserver")
_processes.set_forkserver_preload(
    [
        "dpgrad.engine",
        "pytest",
        "transformers.models.llama.modeling_llama",
        "transformers.models.auto.modeling_auto",
        "peft",
        "dpgrad.hf.trl_trainers",
        "torch.distributed.tensor.parallel",
        "tests.support.frozen",
    ]
)


def run_on_ranks(function, ranks, *arguments, timeout=600):
    """Call `function(*arguments)` on each rank. It is a module-level function."""
    module = ".".join(Path(function.__code__.co_filename).relative_to(ROOT).with_suffix("").parts)
    with tempfile.TemporaryDirectory() as folder:
        processes = []
        for rank in range(ranks):
            own = {"RANK": str(rank), "WORLD_SIZE": str(ranks), "GLOO_SOCKET_IFNAME": _LOOPBACK}
            seed = secrets.token_bytes(KEY_BYTES)  # Each rank has keys of its own, as in a real job.
            job = module, function.__name__, folder, {**os.environ, **own}, seed, arguments
            processes.append(_processes.Process(target=_as_rank, args=job))
            processes[-1].start()
        try:
            for process in processes:
                process.join(timeout)
            codes = [process.exitcode for process in processes]
        finally:
            for process in processes:
                process.kill()
        assert codes == [0] * ranks, "\n".join(
            f"--- rank {log.stem}, exit code {codes[int(log.stem)]}\n{_end_of(log)}"
            for log in sorted(Path(folder).glob("*.log"))
        )


def _end_of(log):
    return re.sub(r"Extension modules: .*", "", log.read_text())[-6000:]


def _as_rank(module, name, folder, environment, seed, arguments):
    import torch
    import torch.distributed as dist

    from dpgrad import torch_private

    os.environ.clear()
    os.environ.update(environment)
    os.chdir(ROOT)
    log = os.open(Path(folder, f"{environment['RANK']}.log"), os.O_WRONLY | os.O_CREAT)
    os.dup2(log, 1)
    os.dup2(log, 2)
    faulthandler.enable(log)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    secrets.token_bytes = seeded_keys(seed)
    code = 1
    try:
        with torch_private.gloo_with_one_thread():
            dist.init_process_group(
                "gloo",
                init_method=f"file://{folder}/store",
                rank=int(environment["RANK"]),
                world_size=int(environment["WORLD_SIZE"]),
                timeout=datetime.timedelta(seconds=180),
            )
            getattr(importlib.import_module(module), name)(*arguments)
        if dist.is_initialized():
            dist.barrier()
        code = 0
    except BaseException:
        traceback.print_exc()
    sys.stdout.flush()
    os._exit(code)  # Tearing the groups down takes seconds, and tests nothing.
