"""The trainer of encoder-decoder models. Theirs adds only generation, so the step needs nothing new."""

from transformers import Seq2SeqTrainer

from dpgrad.hf.trainer import PrivateTrainer


class PrivateSeq2SeqTrainer(PrivateTrainer, Seq2SeqTrainer):
    """`transformers.Seq2SeqTrainer` as a `PrivateTrainer`. An input with its target is one record.

    See docs/trainer.md#encoder-decoder-models.

    Args:
        model: As for `Seq2SeqTrainer`.
        args: As for `Seq2SeqTrainer`.
        *others: As for `Seq2SeqTrainer`.
        privacy: The `PrivacyArguments`.
        **named: As for `Seq2SeqTrainer`.
    """
