"""Runs a function on every rank: under torchrun, or in ranks started here, which use loopback only."""

import logging
import multiprocessing
import os
import shutil
import sys
import tempfile
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.launcher.api import LaunchConfig, elastic_launch

from dpgrad import PrivacyError, torch_private
from dpgrad.cli.finetune.job import under_torchrun
from dpgrad.cli.folders import writing
from dpgrad.cli.problems import Problem
from dpgrad.distributed.leaving import leave_job

Work = Callable[[Any, torch.device], None]
_T = TypeVar("_T")


def launch(prepare: Callable[[], Any], work: Work, ranks: int | None) -> None:
    """`prepare` returns the job, or None if there is none. Under torchrun it runs once the ranks have met."""
    gpus = torch.cuda.device_count()
    if ranks and 0 < gpus < ranks:
        raise Problem(f"--nproc {ranks} is above the {gpus} GPUs here. Lower it.")
    ranks = ranks or gpus or min(os.cpu_count() or 1, 2)
    if under_torchrun():
        _as_rank(work, prepare, "env://")
    elif (job := on_every_rank(prepare)) is not None:
        if ranks == 1:
            _run(work, job, _device())
        else:
            _start_ranks(work, job, ranks)


def on_every_rank(work: Callable[[], _T]) -> _T:
    """`work()`. A problem on any rank becomes that of all, so that none is left waiting."""
    result: Any = None
    problem = None
    try:
        result = work()
    except (Problem, OSError) as error:
        problem = str(error)
    for message in filter(None, _gathered(problem)):
        raise Problem(message)
    return result


def on_first_rank(work: Callable[[], _T]) -> _T:
    """What `work()` returns on the first rank."""
    return _gathered(on_every_rank(lambda: work() if is_first_rank() else None))[0]


def ranks_agree(value: object) -> bool:
    return all(other == value for other in _gathered(value))


def _gathered(value: Any) -> list[Any]:
    if not dist.is_initialized():
        return [value]
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def _start_ranks(work: Work, job: Any, ranks: int) -> None:
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    os.environ.setdefault("OMP_NUM_THREADS", str(max(cores // ranks, 1)))
    # The ranks meet through files, because torch's TCP store would listen on every interface.
    os.environ.update(
        GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback, TORCH_DISABLE_SHARE_RDZV_TCP_STORE="1"
    )
    for name in ("torch.distributed.elastic", "torch.multiprocessing.spawn"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    problems, reporter = multiprocessing.Pipe(duplex=False)  # No file, since the problem may be a full disk.
    with _meeting_folder() as folder, problems, reporter:
        config = LaunchConfig(
            min_nodes=1,
            max_nodes=1,
            nproc_per_node=ranks,
            run_id="dpgrad",
            rdzv_backend="c10d",
            rdzv_endpoint=str(Path(folder, "agent")),
            rdzv_configs={"store_type": "file"},
            local_addr="127.0.0.1",
            max_restarts=0,
            logs_specs=DefaultLogsSpecs(log_dir=folder),
        )
        try:
            elastic_launch(config, _as_child)(work, job, folder, reporter)
        except SignalException as stop:
            raise Problem(f"Stopped by {stop.sigval.name}.") from None
        except Exception as failure:
            if problems.poll():
                raise Problem(problems.recv_bytes().decode(errors="replace")) from None
            if isinstance(failure, ChildFailedError):
                raise Problem(_cause(failure)) from None
            raise


def _meeting_folder() -> "tempfile.TemporaryDirectory[str]":
    """Its room is tried first, because torch's file store can hang on a write that is cut short."""
    remedy = "The ranks meet there. Make room, or set TMPDIR to another folder."
    with writing(Path(tempfile.gettempdir()), remedy):
        with tempfile.TemporaryFile() as trial:
            trial.write(bytes(1 << 16))
        return tempfile.TemporaryDirectory(prefix="dpgrad-")


def _cause(failure: ChildFailedError) -> str:
    """What went wrong first. The other ranks only notice that a peer is gone."""
    killed = [
        item
        for item in failure.failures.items()
        if item[1].exitcode < 0 and item[1].signal_name() != "SIGTERM"
    ]
    if killed:
        rank, process = killed[0]
        return (
            f"Rank {rank} was ended by {process.signal_name()}. If memory ran out, lower --micro-batch-size."
        )
    rank, process = failure.get_first_failure()
    details: Any = process.message
    trace = details["extraInfo"]["py_callstack"] if isinstance(details, dict) else details
    return f"Rank {rank} failed.\n{trace}"


def _end_with_launcher(folder: str) -> None:
    """A rank that outlived a killed launcher would go on writing while the user resumes."""
    if launcher := multiprocessing.parent_process():
        launcher.join()
        shutil.rmtree(folder, ignore_errors=True)
        os._exit(1)


def _as_child(work: Work, job: Any, folder: str, reporter: Connection) -> None:
    threading.Thread(target=_end_with_launcher, args=(folder,), daemon=True).start()
    try:
        _as_rank(work, lambda: job, Path(folder, "ranks").as_uri())
    except Problem as problem:
        # A write this short reaches the pipe in one piece, whatever the other ranks send.
        reporter.send_bytes(str(problem).encode(errors="replace")[:4000])
        raise


def _as_rank(work: Work, prepare: Callable[[], Any], meeting_point: str) -> None:
    device = _device()
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    backend = "cuda:nccl,cpu:gloo" if device.type == "cuda" else "gloo"
    with torch_private.gloo_with_one_thread():
        dist.init_process_group(backend, init_method=meeting_point, rank=rank, world_size=ranks)
    if (job := prepare()) is not None:
        _run(work, job, device)
    leave_job()


def _run(work: Work, job: Any, device: torch.device) -> None:
    try:
        work(job, device)
    except (PrivacyError, OSError) as error:
        raise Problem(str(error)) from None


def _device() -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    return torch.device("cuda", torch.cuda.current_device())


def is_first_rank() -> bool:
    return not dist.is_initialized() or dist.get_rank() == 0
