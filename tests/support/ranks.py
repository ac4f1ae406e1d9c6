"""Runs a function on several CPU ranks, with gloo on loopback."""

import datetime
import faulthandler
import importlib
import multiprocessing
import os
import re
import secrets
import signal
import sys
import tempfile
import traceback
import warnings
from pathlib import Path

from tests.support.keys import KEY_BYTES, seeded_keys

ROOT = Path(__file__).parents[2]
_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
_HEAP_ERROR = re.compile(r"malloc\(\)|free\(\)|corrupted|tcache")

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
    ]
)


def run_on_ranks(function, ranks, *arguments, timeout=600):
    """Call `function(*arguments)` on each rank. It is a module-level function.

    Under load, a rank with tensor parallelism or FSDP2 sometimes dies of a corrupt heap, in one of gloo's own
    threads. The cause is not known. Only after such a death is the job run again, with a warning.
    """
    for attempts_left in (2, 1, 0):
        codes, logs = _run(function, ranks, arguments, timeout)
        corrupt = -signal.SIGSEGV in codes or (-signal.SIGABRT in codes and _HEAP_ERROR.search(logs))
        if not (corrupt and attempts_left):
            break
        warnings.warn(f"A rank crashed, so the job is run again.\n{logs}", stacklevel=2)
    assert codes == [0] * ranks, logs


def _run(function, ranks, arguments, timeout):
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
        return codes, "\n".join(
            f"--- rank {log.stem}, exit code {codes[int(log.stem)]}\n{_end_of(log)}"
            for log in sorted(Path(folder).glob("*.log"))
        )


def _end_of(log):
    text = re.sub(r"Extension modules: .*", "", log.read_text())
    return "".join(
        [*(line for line in text[:-6000].splitlines(True) if _HEAP_ERROR.search(line)), text[-6000:]]
    )


def _as_rank(module, name, folder, environment, seed, arguments):
    import torch
    import torch.distributed as dist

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
