"""Runs a function on several CPU ranks, with gloo on loopback."""

import datetime
import importlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[2]


def run_on_ranks(function, ranks, *arguments, timeout=600):
    """Call `function(*arguments)` on each rank. It is a module-level function, and they are text."""
    module = ".".join(Path(function.__code__.co_filename).relative_to(ROOT).with_suffix("").parts)
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "tests.support.ranks", module, function.__name__, folder, *arguments]
        logs = [Path(folder, f"{rank}.log") for rank in range(ranks)]
        processes = []
        for rank, log in enumerate(logs):
            environment = {
                **os.environ,
                "RANK": str(rank),
                "WORLD_SIZE": str(ranks),
                "GLOO_SOCKET_IFNAME": _LOOPBACK,
            }
            with log.open("w") as output:
                processes.append(
                    subprocess.Popen(command, cwd=ROOT, env=environment, stdout=output, stderr=output)
                )
        try:
            codes = [process.wait(timeout) for process in processes]
        finally:
            for process in processes:
                process.kill()
        assert not any(codes), "\n".join(f"--- rank {log.stem}\n{log.read_text()[-6000:]}" for log in logs)


_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"

if __name__ == "__main__":
    import torch
    import torch.distributed as dist

    module, name, folder, *arguments = sys.argv[1:]
    torch.set_num_threads(1)
    torch.manual_seed(0)
    dist.init_process_group(
        "gloo",
        init_method=f"file://{folder}/store",
        rank=int(os.environ["RANK"]),
        world_size=int(os.environ["WORLD_SIZE"]),
        timeout=datetime.timedelta(seconds=180),
    )
    getattr(importlib.import_module(module), name)(*arguments)
    dist.barrier()
    sys.stdout.flush()
    os._exit(0)  # Tearing the groups down takes seconds, and tests nothing.
