"""Predicts the H100 time of a private and of a plain step of Llama-3.2-1B, without a GPU.

The step runs on fake tensors that answer `is_cuda`, so dpgrad takes its GPU branches and launches its
kernels, and `benchmarks.gpu.meter` prices what it does. A step takes at least the host's time too, which
`benchmarks.host_time` measures on this machine. The exit status is 1 if a goal is missed.
"""

import argparse
import contextlib
import functools
import sys
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
import triton
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode

import dpgrad
from benchmarks import host_time
from benchmarks.gpu.llama import FULL, LAYERS, MOST_LAUNCHES, NARROW, ROWS, Row, llama
from benchmarks.gpu.meter import Cost, Meter, cause
from benchmarks.simulated_8b import borrow_plan
from dpgrad import kernels


@contextlib.contextmanager
def as_on_a_gpu(meter: Meter, *, use_kernels: bool) -> Iterator[None]:
    def uploaded(values: Any, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        meter.launch(cause(), 0, 0)
        return torch.tensor(values, dtype=dtype)

    with contextlib.ExitStack() as stack:
        for patch in (
            mock.patch.multiple(FakeTensor, is_cuda=True, is_cpu=False, data_ptr=lambda _: 0, create=True),
            mock.patch.multiple(kernels, Tensor=FakeTensor, uploaded=uploaded),
            mock.patch.object(triton.JITFunction, "run", lambda *a, **named: meter.launch_ours(*a, **named)),
            # On real tensors transformers finds that it needs no mask.
            mock.patch("transformers.models.llama.modeling_llama.create_causal_mask", return_value=None),
        ):
            stack.enter_context(patch)
        verdicts = {torch.device("cpu"): kernels.KernelChoice(use_kernels, "simulated")}
        for kernel in kernels.KERNELS:
            stack.enter_context(mock.patch.dict(kernel.verdicts, verdicts))
        yield
        if failed := [kernel.verdicts for kernel in kernels.KERNELS if kernel.verdicts != verdicts]:
            raise RuntimeError(f"A kernel fell back to torch in the simulation: {failed}")


def simulate(row: Row, options: argparse.Namespace, *, private: bool) -> Meter:
    fake, meter = FakeTensorMode(allow_non_fake_inputs=True), Meter()
    build = functools.partial(
        llama, layers=options.layers, precision=row.precision, checkpointed=options.two_pass
    )
    with fake:
        model = build(FULL)
    if private:
        model = dpgrad.GradSampleModule(model, grad_sample_mode="ghost")
        borrow_plan(model, build(NARROW))
        optimizer = dpgrad.DPOptimizer(
            torch.optim.AdamW(model.parameters()),
            noise_multiplier=1.0,
            max_grad_norm=1.0,
            expected_batch_size=row.records,
            strategy="two_pass" if options.two_pass else "one_pass",
            trust_loss=True,  # Fake tensors are not followed.
        )
    with fake, as_on_a_gpu(meter, use_kernels=not options.no_kernels):
        ids = torch.zeros(row.records, row.length, dtype=torch.long)
        with meter:
            with torch.autocast("cpu", torch.bfloat16, enabled=row.precision == "autocast"):
                loss = model(input_ids=ids, labels=ids).loss
            loss.backward()
            if private:
                optimizer.pre_step()
    # Fused AdamW reads four tensors for each parameter, and writes three.
    meter.launch("AdamW", 0, 7 * sum(parameter.nbytes for parameter in model.parameters()))
    return meter


def print_profile(row: Row, plain: Meter, private: Meter) -> None:
    def line(title: str, cost: Cost) -> str:
        sizes = f"{cost.flops / 1e12:7.1f} {cost.bytes / 1e9:7.1f}"
        return f"  {title:34}{cost.launches:8d} {sizes} {cost.seconds * 1e3:10.1f}"

    print(f"{row!s:36}launches   TFLOP      GB  device ms")
    for name, meter in (("plain", plain), ("private", private)):
        times = f"host {meter.host * 1e3:.0f} ms ({meter.views} views), step {meter.finished * 1e3:.0f} ms"
        print(f"{line(name, meter.total)}   {times}")
    for why, cost in sorted(private.causes.items(), key=lambda item: -item[1].seconds):
        print(line(f"  {why}", cost))
    print(flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=LAYERS)
    parser.add_argument("--two-pass", action="store_true", help="checkpoint both steps, and take two passes")
    parser.add_argument("--no-kernels", action="store_true", help="price the torch path")
    options = parser.parse_args()
    lines, missed, variant = [], [], "checkpointed" if options.two_pass else "all weights"
    host = host_time.measured(variant, (host_time.UPDATES,))[host_time.UPDATES]
    usual = host.usual * options.layers / LAYERS
    print(f"This host takes {usual * 1e3:.0f} ms for a plain step, and {host.ratio:.2f} of it privately.\n")
    for row in ROWS:
        plain, private = (simulate(row, options, private=flag) for flag in (False, True))
        print_profile(row, plain, private)
        time, launches = private.finished / plain.finished, private.total.launches / plain.total.launches
        here, slow = (
            max(private.finished, k * usual * host.ratio) / max(plain.finished, k * usual) for k in (1, 2)
        )
        cells = f"{time:.3f} | {row.goal:.2f} | {here:.3f} | {slow:.3f} | {launches:.2f} | {MOST_LAUNCHES}"
        lines.append(f"| {row} | {cells} |")
        missed += [str(row)] if time > row.goal or launches > MOST_LAUNCHES else []
    titles = "Time | Goal | With this host | With one half as fast | Launches | Goal"
    print(f"| Predicted, over non-private | {titles} |", "|---" * 7 + "|", *lines, sep="\n")
    if missed:
        sys.exit(f"Goals missed: {'; '.join(missed)}.")


if __name__ == "__main__":
    main()
