"""The options of TRL's trainers that would break the guarantee, each refused by name."""

from collections.abc import Iterator
from typing import Any

from trl import DPOConfig


def in_arguments(args: Any) -> Iterator[str]:
    """`args` may be plain `TrainingArguments`, or None."""
    prefers = isinstance(args, DPOConfig)
    for name in ("packing", "padding_free"):
        if getattr(args, name, False) and not prefers:  # DPO ignores `padding_free`, and says so.
            yield f"{name} puts several records into one row, so they cannot be clipped apart. Turn it off."
    if getattr(args, "activation_offloading", False):
        yield (
            "activation_offloading expects one backward pass for each forward pass, and the checks make "
            "more. Use activation checkpointing, which TRL turns on by default."
        )
    if getattr(args, "label_smoothing_factor", 0):
        yield "label_smoothing_factor is no part of this trainer's loss. Remove it, or use PrivateTrainer."
    if not prefers and getattr(args, "loss_type", "nll") not in ("nll", "dft"):
        yield f"loss_type={args.loss_type!r} has no per-record form here. Use 'nll' or 'dft'."
    if prefers and (sorting := sorted({"aot", "aot_unpaired"}.intersection(args.loss_type))):
        yield f"loss_type={sorting[0]!r} ranks the pairs of a batch, which couples them. Choose another."
    if prefers and args.use_weighting and "sft" in args.loss_type:
        yield "use_weighting with loss_type='sft' scales the whole batch's loss by each pair. Remove one."


def in_trainer(trainer: Any) -> Iterator[str]:
    if getattr(trainer, "aux_loss_enabled", False):
        yield (
            "The experts' balancing loss is computed over the whole batch, which couples the records. Set "
            "router_aux_loss_coef=0.0."
        )
    if "seq_lengths" in (trainer.train_dataset.column_names or ()):
        yield (
            "train_dataset has the column seq_lengths, which packing leaves: a row holds several records, so "
            "they cannot be clipped apart. Pass the data set as it was before packing."
        )
    if trainer.privacy.private_eval and getattr(trainer.args, "eval_packing", False):
        yield "eval_packing puts several records into one row, and private_eval bounds each row. Turn it off."
    if str(trainer.args.metric_for_best_model).endswith("num_tokens"):
        yield "metric_for_best_model names the count of training tokens, which is not logged. Choose another."
    reference = getattr(trainer, "ref_model", None) or trainer.model
    if not getattr(trainer.args, "precompute_ref_log_probs", False):
        if _kind(reference) != _kind(trainer.model):
            yield (
                "ref_model has another architecture than the model, so nothing checks that it keeps the "
                "records apart. Set precompute_ref_log_probs=True, which runs each by itself."
            )
    elif "'dynamic'" in repr(_kind(reference)):
        yield (
            "The reference's dynamic rotary embedding remembers the longest record so far, which nothing "
            "checks under precompute_ref_log_probs. Turn that off, or use a fixed scaling."
        )


def _kind(model: Any) -> tuple[str, Any]:
    """Some kinds of rotary embedding go by the batch's longest record."""
    config = model.config.get_text_config()
    return config.model_type, getattr(config, "rope_parameters", None)
