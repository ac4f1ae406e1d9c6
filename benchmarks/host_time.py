"""The host's share of a GPU step, measured without a GPU.

A Llama of real depth and tiny width does almost no arithmetic, so its time on a CPU is the time that Python
and the dispatcher take. Tensors answer `is_cuda`, so dpgrad takes its GPU branches. A Triton launch is
counted at `LAUNCH` seconds and not run, so the values are meaningless. The wrapped optimizer's update is left
out. Where the host is the bottleneck, this ratio is the step's. The exit status is 1 if a goal is missed.
"""

import argparse
import contextlib
import statistics
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import peft
import torch
import transformers
import triton

import dpgrad
from dpgrad import kernels

VARIANTS = ("all weights", "LoRA", "checkpointed")
NON_PRIVATE, PLAIN_LOOP, UPDATES = "non-private", "plain loop", "updates"
MOST_TIME, MOST_FIRST_STEPS = 1.20, 10
LAUNCH, WARM, TURNS = 10e-6, 34, 25  # The timed steps lie between the checks at 32 and 64.
_counts = Counter[str]()


class HostTime(NamedTuple):
    """One form of the loop, beside the non-private step that takes `usual` seconds."""

    usual: float
    ratio: float
    first: float  # The first step, in non-private ones.
    calls: int
    usual_calls: int


@contextlib.contextmanager
def as_on_a_gpu() -> Iterator[None]:
    def any_output_type(product: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
        return lambda *args, out_dtype=None, **options: product(*args, **options).to(
            out_dtype or args[-1].dtype
        )

    with (
        mock.patch.multiple(torch.Tensor, is_cuda=True, is_cpu=False),
        mock.patch.multiple(torch, bmm=any_output_type(torch.bmm), mm=any_output_type(torch.mm)),
        mock.patch.object(torch.cuda, "device_of", lambda tensor: contextlib.nullcontext()),
        mock.patch.object(triton.JITFunction, "run", lambda *_, **__: _counts.update(["launches"])),
        mock.patch.object(kernels.Kernel, "verdict", lambda *_: kernels.KernelChoice(True, "simulated")),
    ):
        yield


def _now() -> float:
    return time.thread_time() + LAUNCH * _counts["launches"]


class _Idle(torch.optim.SGD):
    def step(self, closure: Any = None) -> None:
        """Both steps would take the same update."""


def stepper(variant: str, form: str) -> Callable[[], float]:
    """A function that takes one step, and gives its seconds. Only `updates` has its loader in them."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.LlamaConfig(
        vocab_size=128, num_hidden_layers=16, use_cache=False, tie_word_embeddings=True, **sizes
    )
    model: Any = transformers.LlamaForCausalLM(config).bfloat16().train()
    if variant == "LoRA":
        model = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules="all-linear"))
    if variant == "checkpointed":
        model.activation_checkpointing_enable()
    optimizer: Any = _Idle([p for p in model.parameters() if p.requires_grad], 0.0)
    loader = torch.utils.data.DataLoader(torch.randint(3, 128, (2, 32)), batch_size=2)
    if form != NON_PRIVATE:
        model, optimizer, loader = dpgrad.PrivacyEngine().make_private(
            module=model, optimizer=optimizer, data_loader=loader, noise_multiplier=1.0, max_grad_norm=1.0
        )

    def by_updates() -> float:
        start = _now()
        for _ in optimizer.updates(lambda model, ids: model(input_ids=ids, labels=ids).loss):
            taken = _now() - start
        return taken

    def by_loop() -> float:
        for ids in loader:
            start = _now()
            optimizer.zero_grad()
            model(input_ids=ids, labels=ids).loss.backward()
            if form != NON_PRIVATE:
                optimizer.pre_step()
            taken = _now() - start
        return taken

    return by_updates if form == UPDATES else by_loop


def python_calls(step: Callable[[], float]) -> int:
    events = Counter[str]()

    def count(frame: Any, event: str, _: Any) -> None:
        events[event] += 1

    sys.setprofile(count)
    step()
    sys.setprofile(None)
    return events["call"]


def measured(variant: str, forms: tuple[str, ...] = (PLAIN_LOOP, UPDATES)) -> dict[str, HostTime]:
    torch.set_num_threads(1)
    steps = [stepper(variant, form) for form in (NON_PRIVATE, *forms)]
    first, *_ = [[step() for step in steps] for _ in range(WARM)]
    with as_on_a_gpu():
        turns = [[step() for step in steps] for _ in range(TURNS)][3:]
        calls = [python_calls(step) for step in steps]
    usual = statistics.median(turn[0] for turn in turns)
    return {
        form: HostTime(
            usual, statistics.median(t[at] / t[0] for t in turns), first[at] / usual, calls[at], calls[0]
        )
        for at, form in enumerate(forms, 1)
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("variants", nargs="*", default=VARIANTS, help=f"of {', '.join(VARIANTS)}")
    missed = []
    print("| Over non-private | Loop | Host time | Python calls | First step |", "|---" * 5 + "|", sep="\n")
    for variant in parser.parse_args().variants:
        for form, found in measured(variant).items():
            cells = (
                f"{found.ratio:.2f} of {found.usual * 1e3:.0f} ms",
                f"{found.calls:,} against {found.usual_calls:,}",
                f"{found.first:.0f}",
            )
            print(f"| {variant} | {form} | {' | '.join(cells)} |", flush=True)
            if found.ratio > MOST_TIME or found.first > MOST_FIRST_STEPS:
                missed.append(f"{variant}, {form}")
    if missed:
        sys.exit(f"Goals missed: {'; '.join(missed)}.")


if __name__ == "__main__":
    main()
