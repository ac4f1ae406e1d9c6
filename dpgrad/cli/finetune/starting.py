"""From a plan to ranks that train: they compare plans, tokenise the records, and say what will happen."""

from typing import Any

import torch
import transformers

import dpgrad
from dpgrad.cli.finetune.job import Job, RunPlan, outcome
from dpgrad.cli.finetune.launch import is_first_rank, launch, on_every_rank, on_first_rank, ranks_agree
from dpgrad.cli.finetune.output import digest_of
from dpgrad.cli.folders import REPORT
from dpgrad.cli.pretrained import file_of, loading, positions_of
from dpgrad.cli.problems import Problem
from dpgrad.cli.records import Record
from dpgrad.cli.tokens import Encoder, Tokens

# Flags that a resume may change, but in which the ranks may not differ.
_SHARED = "micro_batch_size precision compile checkpoint_activations save_every eval_every resume dry_run"


def start(plan: RunPlan | Problem, ranks: int | None) -> None:
    launch(lambda: _prepared(plan), _train, ranks)


def _train(job: Job, device: torch.device) -> None:
    from dpgrad.cli.finetune.training import train

    train(job, device)


def _prepared(found: RunPlan | Problem) -> Job | None:
    """The job, or None if there is nothing to train. Only the first rank looks at the output folder."""
    plan = on_every_rank(lambda: _raised(found))
    flags = [getattr(plan.options, name) for name in _SHARED.split()]
    if not ranks_agree((plan.output.identity, digest_of(plan.held_out), plan.past.history, flags)):
        raise Problem("The machines differ in their data or flags. Give each the same files and command.")
    if on_first_rank(lambda: _is_over(plan)):
        return None
    job = on_every_rank(lambda: _tokenised(plan))
    if plan.options.dry_run:
        _say("This was a dry run: nothing was written, and no privacy was spent.")
        return None
    return job


def _raised(found: RunPlan | Problem) -> RunPlan:
    if isinstance(found, Problem):
        raise found
    return found


def _is_over(plan: RunPlan) -> bool:
    output, options = plan.output, plan.options
    output.check(resume=options.resume)
    if output.finished:
        _say(f"The run had finished. {outcome(output)}")
    elif output.trained and options.dry_run:
        _say("The training had finished. Leave out --dry-run to complete the folder.")
    elif output.trained:
        with output.claimed(resume=options.resume, checkpoints=False):
            _say(f"The run had finished. {outcome(output)}")
    return output.trained


def _tokenised(plan: RunPlan) -> Job:
    options = plan.options
    with loading(options.model):
        _require_whole(options.model)
        config = transformers.AutoConfig.from_pretrained(options.model)
        encoder = Encoder(transformers.AutoTokenizer.from_pretrained(options.model))
    length = min(options.max_length, positions_of(config) or options.max_length)
    limit = (
        f"--max-length {length}" if length == options.max_length else f"The model's limit of {length} tokens"
    )
    records, cuts = _cut(encoder, plan.records, length, limit, "record")
    held_out, cuts_in_held_out = _cut(encoder, plan.held_out, length, limit, "evaluation record")
    _require_embedded(options.model, config, [*records, *held_out])
    _describe(plan)
    if options.dry_run:
        _say(f"{cuts} These counts have no noise, so keep them as secret as the data.")
    else:
        _say(f"{limit} cuts any longer record. --dry-run counts those.")
    if (options.dry_run or not options.private_eval) and any(
        len(tokens.ids) == length for tokens in held_out
    ):
        _say(cuts_in_held_out)
    # The number of private ones must not go by what they hold.
    return Job(
        plan, records, [tokens for tokens in held_out if tokens.has_target or options.private_eval], length
    )


def _require_whole(model: str) -> None:
    if file_of(model, "adapter_config.json"):
        raise Problem(
            f"{model} is an adapter, and tuning starts from a whole model. Give its base as --model, or "
            f"merge the two and keep any {REPORT} with the result, with its key `weights` set to null."
        )


def _require_embedded(model: str, config: Any, records: list[Tokens]) -> None:
    size = getattr(config.get_text_config(), "vocab_size", None)
    if size and any(max(tokens.ids, default=0) >= size for tokens in records):
        raise Problem(
            f"The tokenizer of {model} gives ids beyond the model's {size:,} tokens, so the two do not "
            "belong together. Resize the model's embeddings, or give another --model."
        )


def _cut(
    encoder: Encoder, records: list[Record], length: int, limit: str, noun: str
) -> tuple[list[Tokens], str]:
    """Each record's first tokens, and a sentence on what is lost."""
    kept, lengths = [], []
    for number, record in enumerate(records, 1):
        encoder.require_suited(record)
        try:
            tokens = encoder.encode(record)
        except Problem as problem:
            raise Problem(f"{noun.capitalize()} {number}: {problem}") from None
        kept.append(tokens.cut(length))
        lengths.append(len(tokens.ids))
    cut, longest = sum(whole > length for whole in lengths), max(lengths, default=0)
    emptied = sum(not tokens.has_target for tokens in kept)
    if records and emptied == len(records):
        if not cut:
            raise Problem(f"No {noun} has an answer, or a second token, to learn. Give other data.")
        raise Problem(
            f"{limit} cuts every {noun} before its answer begins, and the longest has {longest:,} tokens. "
            "Raise --max-length, or shorten the prompts."
        )
    left = f", and leaves {emptied:,} with nothing to learn" if emptied else ""
    return (
        kept,
        f"{limit} cuts {cut:,} of {len(records):,} {noun}s{left}. The longest has {longest:,} tokens.",
    )


def _describe(plan: RunPlan) -> None:
    if plan.options.data is None:
        _say(f"No --data given: training on {len(plan.records)} synthetic clinic notes.")
    unit, count = ("record", len(plan.records)) if plan.users is None else ("user", len(set(plan.users)))
    accountant = dpgrad.PLDAccountant()
    accountant.history = [*plan.past.history, *filter(None, [plan.searching, plan.evaluating]), plan.spending]
    at_most = ", or fewer if memory is short" * (plan.options.noise_bands == "auto" and plan.bands > 1)
    rate = plan.options.lr or ("searched" if plan.searching else "set when the weights have loaded")
    decay = "no" if plan.options.lr_decay == "none" else plan.options.lr_decay
    lines: dict[str, Any] = {
        "Records": f"{len(plan.records):,} ({plan.output.kind})",
        "Users": plan.users
        and f"{count:,}, of whom each brings at most {plan.most_records} records to a step",
        "Canaries": plan.options.audit
        and f"{plan.options.audit:,}, each a {unit} that a coin includes or blanks",
        "Earlier steps": plan.past.steps
        and f"{plan.past.steps:,} of the starting model, which epsilon covers",
        "Steps": f"{plan.steps:,}, each of {plan.batch_size:,} {unit}s on average "
        f"({plan.steps * plan.batch_size / plan.units:.2f} epochs)",
        "Learning rate": f"{rate}, with a warm-up of {plan.options.warmup_steps:,} and {decay} decay",
        "Evaluations": plan.evaluating and f"{plan.evaluating[2]:,}, with noise, which epsilon covers",
        "Noise bands": plan.options.noise_bands != 1 and f"{plan.bands}{at_most}",
        "Noise window": plan.options.noise_window > 1 and plan.options.noise_window,
        "Search": plan.searching and f"about {plan.searching[1]:g} such runs, which epsilon covers together",
        "Noise multiplier": f"{plan.spending[0]:.4f}",
        "Epsilon": f"{accountant.get_epsilon(plan.delta):.3f} at delta {plan.delta:g}, for each {unit}",
    }
    _say("\n".join(f"{name + ':':<18}{line}" for name, line in lines.items() if line))
    if plan.options.noise_window > 1 and plan.options.save_every and plan.spending[2] == 1:
        _say(
            "Warning: with --noise-window, one epoch spends its budget at its first step. After a resume the "
            "rest gets independent noise, and much of it. If you expect one, leave out the window."
        )
    if plan.past.caveat:
        _say(f"Warning: {plan.past.caveat}")


def _say(message: str) -> None:
    if is_first_rank():
        print(message, flush=True)
