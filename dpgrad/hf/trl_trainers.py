"""TRL's trainers, with a loss of per-record terms. TRL prepares the data, and its formulas stay its own."""

import contextlib
import inspect
import math
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch.nn.functional as F
from datasets import Dataset
from torch import Tensor, nn
from torch.utils.data import DataLoader
from trl import DPOTrainer, RewardTrainer, SFTTrainer

from dpgrad import declare_rows
from dpgrad.checkpoint import carried
from dpgrad.engine import ledger_of
from dpgrad.hf import refusals, trl_refusals
from dpgrad.hf.arguments import PrivacyArguments
from dpgrad.hf.evaluating import EvaluatingTrainer
from dpgrad.hf.scoring import Scorer
from dpgrad.hf.sharding import ReadingWhole, finish_head, is_sharded
from dpgrad.hf.trainer import PrivateTrainer
from dpgrad.training.evaluation import Estimate
from dpgrad.training.optimizer import run_behind

_ANSWERS = "chosen_ids", "rejected_ids"


class _PrivateTRL(PrivateTrainer):
    """What they share: their arguments, and that TRL's own metrics of private records are dropped."""

    _metrics: dict[str, Any]
    _LOGGED = "The logged loss has noise, and TRL's other metrics of the training records are left out."

    def __init__(self, *given: Any, privacy: PrivacyArguments, **named: Any) -> None:
        build = super(PrivateTrainer, self).__init__
        named = inspect.signature(build).bind(*given, **named).arguments
        self._set_up(privacy, named)
        refusals.refuse(trl_refusals.in_arguments(named.get("args")))
        sharded = isinstance(model := named.get("model"), nn.Module) and is_sharded(model)
        with ReadingWhole() if sharded else contextlib.nullcontext():
            build(**named)
        if self.is_fsdp_enabled and not sharded:
            self.model.register_forward_hook(finish_head, with_kwargs=True, prepend=True)
        self._finish_setting_up()

    def _refuse_options(self) -> None:
        super()._refuse_options()
        refusals.refuse(trl_refusals.in_arguments(self.args))
        refusals.refuse(trl_refusals.in_trainer(self))

    def _prepare_dataset(self, *args: Any, **kwargs: Any) -> Any:
        """TRL drops records by their lengths, which the number of records would show. Private ones stay."""
        usual = Dataset.filter
        if self.privacy.private_eval or "train" in (kwargs.get("dataset_name"), args[-1]):
            Dataset.filter = _same
        try:
            return super()._prepare_dataset(*args, **kwargs)
        finally:
            Dataset.filter = usual

    def _noised_loss(self, loader: DataLoader[Any], user_ids: Any) -> Estimate:
        try:
            return super()._noised_loss(loader, user_ids)
        finally:
            self._metrics["eval"].clear()

    @contextlib.contextmanager
    def _scoring(self, model: nn.Module, **options: Any) -> Iterator[Scorer]:
        """TRL gathers its metrics as if all ranks had equally many records, so here none are gathered."""
        routes = hasattr(self.model.config.get_text_config(), "output_router_logits")
        self.accelerator.gather = self.accelerator.gather_for_metrics = _same
        try:
            yield Scorer(model, **options, **({"output_router_logits": False} if routes else {}))
        finally:
            del self.accelerator.gather, self.accelerator.gather_for_metrics
            self._metrics["train"].clear()
            self._total_train_tokens = 0

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        self._metrics["eval"].pop("num_tokens", None)  # It counts the training tokens.
        super().log(logs, start_time)


class PrivateSFTTrainer(_PrivateTRL, SFTTrainer, EvaluatingTrainer):
    """TRL's `SFTTrainer` as a `PrivateTrainer`. A record's loss is the mean over its own labels.

    See docs/trl.md.

    Args:
        *given: As for `SFTTrainer`.
        privacy: The `PrivacyArguments`.
        **named: As for `SFTTrainer`.
    """

    def compute_loss(
        self, model: nn.Module, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        if not self.model.training:
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        with self._scoring(model, logits=return_outputs) as scorer:
            scores = scorer(**inputs, use_cache=False)
        terms = -scores.log_probs
        if self.args.loss_type == "dft":
            terms = terms * scores.log_probs.detach().exp()
        loss = scores.record_means(terms).mean()
        return (loss, scorer.outputs) if return_outputs else loss


class PrivateDPOTrainer(_PrivateTRL, DPOTrainer, EvaluatingTrainer):
    """TRL's `DPOTrainer` as a `PrivateTrainer`. A prompt with its two answers is one record.

    See docs/trl.md.

    Args:
        *given: As for `DPOTrainer`.
        privacy: The `PrivacyArguments`.
        **named: As for `DPOTrainer`.
    """

    loss_types: list[str]
    loss_weights: list[float]
    _precompute_model_hash: str

    def train(self, *args: Any, **kwargs: Any) -> Any:
        """The weights will depend on the reference, and so on the records that it was trained on."""
        reference, ledger = self.ref_model, ledger_of(self.privacy_engine)
        if reference is not None and (steps := carried.inherit(ledger, reference)):
            warnings.warn(
                f"ref_model brings {steps} private steps, and this trainer's epsilon and target cover them. "
                "If they were on other people's records, load the reference anew, with disjoint_data=True.",
                stacklevel=2,
            )
        return super().train(*args, **kwargs)

    def _precompute_ref_logps(self, dataset: Any, name: str, batch_size: int) -> Any:
        """One pair at a time, as no check sees these batches. Values that TRL has cached are not used."""
        if name != "train" and not self.privacy.private_eval:
            return super()._precompute_ref_logps(dataset, name, batch_size)
        model_hash = self._precompute_model_hash
        self._precompute_model_hash = f"{model_hash}, by single pairs"
        try:
            return super()._precompute_ref_logps(dataset, name, 1)
        finally:
            self._precompute_model_hash = model_hash

    def _private_collator(self) -> Callable[[list[Any]], Any]:
        return partial(_pairs, self.data_collator)

    def _compute_loss(self, model: nn.Module, inputs: Any, return_outputs: bool) -> Any:
        if not self.model.training:
            return super()._compute_loss(model, inputs, return_outputs)
        with contextlib.ExitStack() as stack:
            scorer = stack.enter_context(
                self._scoring(model, logits=return_outputs, metrics=True, squares=self.use_weighting)
            )
            sft_weight = stack.enter_context(self._without_sft_term())
            # The reference is frozen, and the checks on the model hold for it too.
            run_behind(self.optimizer).side_modules.vouched.update(filter(None, (self.ref_model, self.model)))
            loss = super()._compute_loss(scorer, inputs, False)
        if sft_weight is not None:
            chosen, _ = scorer.scores.record_means(-scorer.scores.log_probs).chunk(2)
            loss = loss + sft_weight * chosen.mean()
        return (loss, scorer.outputs) if return_outputs else loss

    @contextlib.contextmanager
    def _without_sft_term(self) -> Iterator[float | None]:
        """TRL takes that term over the whole batch's tokens. Yields its weight, if there is one."""
        types, weights = self.loss_types, self.loss_weights
        terms = list(zip(types, weights, strict=True))
        self.loss_types = [name for name, _ in terms if name != "sft"]
        self.loss_weights = [weight for name, weight in terms if name != "sft"]
        try:
            yield sum(weight for name, weight in terms if name == "sft") if "sft" in types else None
        finally:
            self.loss_types, self.loss_weights = types, weights


class PrivateRewardTrainer(_PrivateTRL, RewardTrainer, EvaluatingTrainer):
    """TRL's `RewardTrainer` as a `PrivateTrainer`. A chosen text with its rejected one is one record.

    See docs/trl.md#reward-models.

    Args:
        *given: As for `RewardTrainer`.
        privacy: The `PrivacyArguments`.
        **named: As for `RewardTrainer`.
    """

    def _private_collator(self) -> Callable[[list[Any]], Any]:
        return partial(_pairs_within, self.args.max_length or math.inf, self.data_collator)

    def compute_loss(
        self, model: nn.Module, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        """TRL's loss, to which a private pair that is too long adds nothing."""
        if not (self.model.training or self.privacy.private_eval):
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        outputs = model(**{name: inputs[name] for name in inputs if name != "margin"}, use_cache=False)
        chosen, rejected = outputs.logits.squeeze(-1).chunk(2)
        losses = -F.logsigmoid(chosen - rejected - inputs.get("margin", 0.0))
        if centering := self.args.center_rewards_coefficient:
            losses = losses + centering * (chosen + rejected).square()
        loss = losses.masked_fill(_is_blank(inputs["input_ids"], inputs["attention_mask"]), 0).mean()
        return (loss, outputs) if return_outputs else loss


def _pairs(collate: Callable[[list[Any]], Any], items: list[Any]) -> Any:
    """The losses join row i with row n + i."""
    declare_rows(items, 2 * list(range(len(items))))
    return collate(items)


def _pairs_within(limit: float, collate: Callable[[list[Any]], Any], items: list[Any]) -> Any:
    """A longer pair may not fit the model. It becomes a blank: the same single token twice."""

    def within(item: Any) -> Any:
        longest = max((item[name] for name in _ANSWERS), key=len)
        return item if len(longest) <= limit else {**item, **dict.fromkeys(_ANSWERS, longest[:1])}

    return _pairs(lambda pairs: collate(list(map(within, pairs))), items)


def _is_blank(ids: Tensor, mask: Tensor) -> Tensor:
    """By the rows themselves, as a collator may sort them."""
    (chosen, rejected), lengths = (ids * mask).sum(1).chunk(2), mask.sum(1).chunk(2)
    return (chosen == rejected) & (lengths[0] == 1) & (lengths[1] == 1)


def _same(value: Any, *_: Any, **__: Any) -> Any:
    return value
