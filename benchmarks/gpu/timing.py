"""Times a private step in turns with a non-private one, with memory and a profile."""

import contextlib
import gc
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch.profiler import ProfilerActivity, profile
from torch.utils.data import DataLoader

import dpgrad
from benchmarks.first_step import runs_checks
from benchmarks.gpu.workloads import Record, Workload
from dpgrad import kernels

Note = Callable[[str, Any], None]


class Contender:
    """One whole step: loading, forward, backward, noise and fused AdamW. Each draw is the whole data set."""

    def __init__(self, workload: Workload, device: torch.device, *, private: bool) -> None:
        self.workload, self.device, self.on_gpu = workload, device, device.type == "cuda"
        before = self._allocated()
        torch.manual_seed(0)
        with device:
            self.model = workload.model(self.on_gpu)
        trained = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        self.optimizer: Any = torch.optim.AdamW(trained, 1e-5, fused=True)
        size = workload.records if self.on_gpu else min(workload.records, 4)
        records: Any = [workload.record(self.model, self.on_gpu) for _ in range(size * workload.microbatches)]
        self.loader = DataLoader(records, len(records) if private else size, pin_memory=self.on_gpu)
        if private:
            self.model, self.optimizer, self.loader = dpgrad.PrivacyEngine().make_private(
                module=self.model,
                optimizer=self.optimizer,
                data_loader=self.loader,
                noise_multiplier=1.0,
                max_grad_norm=1.0,
                max_physical_batch_size=size if workload.microbatches > 1 else None,
            )
        self.by_updates, self.taken = private and workload.updates, 0
        self.first = self.step()
        self.step()
        self.resident = self._allocated() - before

    def step(self, count: int = 1) -> float:
        """The seconds for each of `count` steps in a row. As in training, only the last is waited for."""
        start = time.perf_counter()
        self.taken += count
        for _ in range(count):
            if self.by_updates:
                list(self.optimizer.updates(self._loss))
            else:
                for batch in self.loader:
                    self._loss(self.model, batch).backward()
                self.optimizer.step()
            self.optimizer.zero_grad()
        torch.get_device_module(self.device).synchronize()
        return (time.perf_counter() - start) / count

    def _loss(self, model: Any, batch: Record) -> torch.Tensor:
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.workload.autocast):
            return model(**{name: v.to(self.device, non_blocking=True) for name, v in batch.items()}).loss

    def steady(self, count: int = 1) -> "Contender":
        """Itself, once none of its next `count` steps repeats the checks."""
        while runs_checks(self.taken, count):
            self.step()
        return self

    def peak_bytes(self) -> int:
        """Without what the other contender keeps on the device."""
        if not self.on_gpu:
            return 0
        others = self._allocated() - self.resident
        torch.cuda.reset_peak_memory_stats()
        self.step()
        return torch.cuda.max_memory_allocated() - others

    def profiled(self) -> tuple[int, Counter[str]]:
        """The step's launches, and its milliseconds by kernel. On a CPU, operators stand for kernels."""
        with profile(activities=[ProfilerActivity.CUDA if self.on_gpu else ProfilerActivity.CPU]) as trace:
            self.step()
        events = [
            (
                event.key,
                event.count,
                event.self_device_time_total if self.on_gpu else event.self_cpu_time_total,
            )
            for event in trace.key_averages()
        ]
        launched = [event for event in events if event[2] > 0]
        return sum(count for _, count, _ in launched), Counter({key: t / 1e3 for key, _, t in launched})

    def _allocated(self) -> int:
        gc.collect()
        return torch.cuda.memory_allocated() if self.on_gpu else 0


@contextlib.contextmanager
def contenders(workload: Workload, device: torch.device) -> Iterator[tuple[Contender, Contender]]:
    plain, private = (Contender(workload, device, private=flag) for flag in (False, True))
    yield plain, private
    for contender in (plain, private):  # The caller still holds them while the next two are built.
        vars(contender).clear()


@contextlib.contextmanager
def without_kernels(device: torch.device) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for kernel in kernels.KERNELS:
            stack.enter_context(mock.patch.dict(kernel.verdicts, {device: kernels.KernelChoice(False, "")}))
        yield


def in_turns(plain: Contender, private: Contender, rounds: int, steps: int) -> dict[str, Any]:
    turns = []
    for number in range(rounds):
        order = (plain, private)[:: -1 if number % 2 else 1]
        turns.append({contender: contender.steady(steps).step(steps) for contender in order})
    ratios = [turn[private] / turn[plain] for turn in turns]
    return {
        "ratio": round(statistics.median(ratios), 3),
        "range": [round(min(ratios), 3), round(max(ratios), 3)],
        "plain_ms": round(1e3 * statistics.median(turn[plain] for turn in turns), 1),
        "private_ms": round(1e3 * statistics.median(turn[private] for turn in turns), 1),
    }


def note_time(plain: Contender, private: Contender, rounds: int, steps: int, note: Note) -> None:
    title, sizes = plain.workload.title, (rounds, steps) if plain.on_gpu else (2, 1)
    note(f"{title}: time", {"goal": plain.workload.goal, **in_turns(plain, private, *sizes)})
    note(f"{title}: first step, seconds", {"plain": plain.first, "private": private.first})
    note(f"{title}: peak GB", {"plain": plain.peak_bytes() / 1e9, "private": private.peak_bytes() / 1e9})


def note_profile(plain: Contender, private: Contender, note: Note) -> None:
    """The profiler leaves every later launch slower, so nothing is timed after this."""
    title = plain.workload.title
    (plain_launches, before), (launches, after) = plain.profiled(), private.steady().profiled()
    note(f"{title}: launches", {"plain": plain_launches, "private": launches})
    note(f"{title}: device ms", {"plain": round(before.total(), 1), "private": round(after.total(), 1)})
    after.subtract(before)
    changes = sorted(after.items(), key=lambda item: -abs(item[1]))[:16]
    note(f"{title}: ms added, by kernel", [[name[:120], round(change, 2)] for name, change in changes])
