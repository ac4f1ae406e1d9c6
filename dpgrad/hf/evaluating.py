"""Evaluation in a private trainer: on records that need no protection, or else with noise."""

import math
import warnings
from typing import Any

from accelerate.utils import broadcast_object_list
from torch import nn
from torch.utils.data import DataLoader
from transformers import Trainer

from dpgrad.engine import evaluation_noise_of, ledger_of
from dpgrad.errors import PrivacyError
from dpgrad.hf import users
from dpgrad.mechanism.randomness import new_secret
from dpgrad.training import evaluation
from dpgrad.training.overlap import shared_records

OVERLAP = (
    "The evaluation set has records that are also in train_dataset, and its metrics would have no noise. "
    "Remove them from it, or set private_eval=True in PrivacyArguments."
)


class EvaluatingTrainer(Trainer):
    """A private trainer's evaluation. It comes after TRL's classes, which tokenise what `evaluate` gets."""

    control: Any

    def _refuse_overlap(self, given: Any) -> None:
        if not self.privacy.private_eval and self._overlaps.between(self.train_dataset, given):
            raise PrivacyError(OVERLAP)

    def evaluate(self, eval_dataset: Any = None, *args: Any, **kwargs: Any) -> Any:
        given = self.eval_dataset if eval_dataset is None else eval_dataset
        given = self.eval_dataset[given] if isinstance(given, str) else given
        self._refuse_overlap(given)
        with self._logs.during("evaluation"):
            if not self.privacy.private_eval or given is None or isinstance(given, dict):
                return super().evaluate(eval_dataset, *args, **kwargs)
            name, loader = self.privacy.user_ids, self._loader_over(given)
            with self._logs.during("step"):
                loss = self._noised_loss(loader, name and users.column(given, name))
            prefix = (*args[1:], kwargs.get("metric_key_prefix", "eval"))[0]
            metrics = {f"{prefix}_loss": loss.mean, f"{prefix}_loss_error": loss.standard_error}
            metrics["epsilon"] = self.privacy_engine.get_epsilon(self._delta)
            self.log(metrics)
        self.control = self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
        return metrics

    def _noised_loss(self, loader: DataLoader[Any], user_ids: Any) -> evaluation.Estimate:
        return noised_loss(self, loader, user_ids)

    def predict(self, test_dataset: Any, *args: Any, **kwargs: Any) -> Any:
        """The predictions are the caller's. The metrics would reach the callbacks."""
        if self.privacy.private_eval:
            raise PrivacyError(
                "With private_eval, predict would give metrics without noise. Call the model yourself."
            )
        self._refuse_overlap(test_dataset)
        return super().predict(test_dataset, *args, **kwargs)


def sets_in(given: Any) -> list[Any]:
    """`given` is one data set, a dict of them, or None."""
    return [one for one in (given.values() if isinstance(given, dict) else [given]) if one is not None]


class Overlaps:
    """Each pair of data sets is compared once."""

    def __init__(self) -> None:
        self._known: list[tuple[Any, Any, bool]] = []

    def between(self, training: Any, given: Any) -> bool:
        return training is not None and any(self._of(training, one) for one in sets_in(given))

    def _of(self, training: Any, other: Any) -> bool:
        for first, second, found in self._known:
            if first is training and second is other:
                return found
        found = shared_records(*_in_common_columns(training, other))
        self._known = [*self._known[-15:], (training, other, found)]
        return found


def _in_common_columns(*pair: Any) -> tuple[Any, ...]:
    if not all(hasattr(one, "column_names") and hasattr(one, "__len__") for one in pair):
        return pair
    common = sorted(set(pair[0].column_names) & set(pair[1].column_names))
    # A transform may read any column.
    plain = common and pair[0] is not pair[1] and all(one.format["type"] != "custom" for one in pair)
    return tuple(one.select_columns(common) for one in pair) if plain else pair


def planned_count(trainer: Any, steps: int, steps_per_epoch: int) -> int:
    """The most evaluations in so many more steps, with one after them."""
    args = trainer.args
    every = {"steps": trainer.state.eval_steps, "epoch": steps_per_epoch}.get(args.eval_strategy.value)
    during = 0 if not every else math.ceil(steps / every) + 1
    return (during + args.eval_on_start + 1) * max(len(sets_in(trainer.eval_dataset)), 1)


def noised_loss(trainer: Any, loader: DataLoader[Any], user_ids: Any) -> evaluation.Estimate:
    def loss_of(model: nn.Module, batch: Any) -> Any:
        loss = trainer.prediction_step(model, batch, prediction_loss_only=True)[0]
        if loss is None:
            raise ValueError("private_eval gives the loss, but the evaluation set has no labels. Add them.")
        return loss

    engine = trainer.privacy_engine
    found = evaluation.evaluate(
        ledger_of(engine),
        loss_of,
        loader,
        trainer.model,
        (0.0, evaluation.MOST_LOSS),
        evaluation_noise_of(engine),
        user_ids=user_ids,
        secure=engine.secure_mode,
        secret=broadcast_object_list([new_secret()])[0],
    )
    if found.mean - found.standard_error > 0.8 * evaluation.MOST_LOSS:
        warnings.warn(
            f"private_eval clips each record's loss at {evaluation.MOST_LOSS:g}, and most seem to be above "
            "that. For other bounds, call trainer.privacy_engine.evaluate.",
            stacklevel=2,
        )
    return found
