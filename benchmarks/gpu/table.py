"""Times a private step of Llama-3.2-1B in turns with a non-private one, with memory and a profile."""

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
from benchmarks.gpu.llama import FULL, LAYERS, NARROW, ROWS, Row, llama
from dpgrad import kernels

ROUNDS, STEPS = 7, 5


class Contender:
    """One whole step: loading, forward, backward, noise and fused AdamW. Each draw is the whole data set."""

    def __init__(self, row: Row, device: torch.device, *, private: bool) -> None:
        self.row, self.device, self.on_gpu = row, device, device.type == "cuda"
        sizes, layers, length = (FULL, LAYERS, row.length) if self.on_gpu else (NARROW, 1, row.length // 64)
        before = self._allocated()
        torch.manual_seed(0)
        with device:
            self.model = llama(sizes, layers, row.precision)
        self.optimizer: Any = torch.optim.AdamW(self.model.parameters(), 1e-5, fused=True)
        records = list(torch.randint(sizes["vocab_size"], (row.records, length)))
        self.loader = DataLoader(records, row.records, pin_memory=self.on_gpu)
        if private:
            self.model, self.optimizer, self.loader = dpgrad.PrivacyEngine().make_private(
                module=self.model,
                optimizer=self.optimizer,
                data_loader=self.loader,
                noise_multiplier=1.0,
                max_grad_norm=1.0,
            )
        self.taken = 0
        self.step(3)
        self.resident = self._allocated() - before

    def step(self, count: int = 1) -> float:
        """The seconds for each of `count` steps in a row. As in training, only the last is waited for."""
        start = time.perf_counter()
        self.taken += count
        for _ in range(count):
            for batch in self.loader:
                ids = batch.to(self.device, non_blocking=True)
                with torch.autocast(
                    self.device.type, torch.bfloat16, enabled=self.row.precision == "autocast"
                ):
                    loss = self.model(input_ids=ids, labels=ids).loss
                loss.backward()
                self.optimizer.step()
                self.optimizer.zero_grad()
        torch.get_device_module(self.device).synchronize()
        return (time.perf_counter() - start) / count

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


def run(device: torch.device, record: Callable[[str, Any], None]) -> None:
    """All times come first, because the profiler leaves every later launch slower."""
    rounds, steps = (ROUNDS, STEPS) if device.type == "cuda" else (2, 1)
    for row, plain, private in _contenders(device):
        record(f"{row}: time", {"goal": row.goal, **in_turns(plain, private, rounds, steps)})
        record(f"{row}: peak GB", {"plain": plain.peak_bytes() / 1e9, "private": private.peak_bytes() / 1e9})
        with without_kernels(device):
            private.step()
            record(f"{row}: time on the torch path", in_turns(plain, private, 3, 1))
    record("paths in use", dict(kernels.paths(device)))
    for row, plain, private in _contenders(device):
        (plain_launches, before), (launches, after) = plain.profiled(), private.steady().profiled()
        record(f"{row}: launches", {"plain": plain_launches, "private": launches})
        record(f"{row}: device ms", {"plain": round(before.total(), 1), "private": round(after.total(), 1)})
        after.subtract(before)
        changes = sorted(after.items(), key=lambda item: -abs(item[1]))[:16]
        record(f"{row}: ms added, by kernel", [[name[:120], round(change, 2)] for name, change in changes])


def _contenders(device: torch.device) -> Iterator[tuple[Row, Contender, Contender]]:
    for row in ROWS if device.type == "cuda" else ROWS[::3]:  # Two have both shapes and both precisions.
        pair = [Contender(row, device, private=flag) for flag in (False, True)]
        yield row, pair[0], pair[1]
        for contender in pair:  # The caller still holds them while the next two are built.
            vars(contender).clear()
