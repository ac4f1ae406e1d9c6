"""What the checks of the first step cost, in time and in peak memory, beside a plain step.

The model is a Llama with a vocabulary of 65,536, at 2 records of 512 tokens. Each contender runs in a process
of its own. Exits with an error if a goal is missed.
"""

import argparse
import json
import resource
import statistics
import subprocess
import sys
import time

import torch
from torch.utils.data import DataLoader

import dpgrad

MOST_STEPS, MOST_MEMORY = 4.0, 1.10


def runs_checks(taken: int, count: int) -> bool:
    """Whether any of the next `count` steps repeats the checks, and so is no steady one."""
    return (taken + count).bit_length() > taken.bit_length()


def measured(private: bool, records: int, length: int) -> dict[str, float]:
    """Seconds and peak memory. The checks run in steps 1, 2 and 4, so the last three steps are steady."""
    import transformers

    sizes = {"hidden_size": 256, "intermediate_size": 688, "num_hidden_layers": 3, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=65_536, use_cache=False, **sizes)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    model = transformers.LlamaForCausalLM(config)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    loader = DataLoader(torch.randint(config.vocab_size, (records, length)), records)
    if private:
        model, optimizer, loader = dpgrad.PrivacyEngine().make_private(
            module=model, optimizer=optimizer, data_loader=loader, noise_multiplier=1.0, max_grad_norm=1.0
        )
    seconds, peaks = [], []
    for _ in range(7):
        start = time.perf_counter()
        for ids in loader:
            optimizer.zero_grad()
            model(input_ids=ids, labels=ids).loss.backward()
            optimizer.step()
        seconds.append(time.perf_counter() - start)
        peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)
    steady = statistics.median(seconds[4:])
    return {"first": seconds[0], "repeat": seconds[3], "steady": steady, "peak": peaks[0], "later": peaks[-1]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--records", type=int, default=2)
    parser.add_argument("--length", type=int, default=512)
    parser.add_argument("--only", choices=["plain", "private"], help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.only:
        print(json.dumps(measured(options.only == "private", options.records, options.length)))
        return
    command = [sys.executable, "-m", "benchmarks.first_step", *sys.argv[1:], "--only"]
    plain, private = (json.loads(subprocess.check_output([*command, name])) for name in ("plain", "private"))
    # A plain first step is slower too: it allocates, and makes the optimizer's state.
    extra = {key: private[key] - private["steady"] - (plain[key] - plain["steady"]) for key in plain}
    checks, repeat = (extra[key] / plain["steady"] for key in ("first", "repeat"))
    memory = private["peak"] / plain["peak"]
    print(f"A plain step takes {plain['steady']:.2f} s.")
    print(f"The first step's checks take {checks:.1f} plain steps, and a repeat takes {repeat:.1f}.")
    print(f"The first step's peak memory is {memory:.2f} times the plain first step's.")
    print(f"The peak of all steps is {private['later'] / plain['later']:.2f} times the plain steps'.")
    sys.exit(checks > MOST_STEPS or memory > MOST_MEMORY)


if __name__ == "__main__":
    main()
