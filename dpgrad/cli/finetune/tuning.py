"""One run of `dpgrad finetune`. It trains through the public interface only."""

import functools
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.data import DataLoader

import dpgrad
from dpgrad.cli.finetune.batches import collate, record_losses
from dpgrad.cli.finetune.canaries import Canaries
from dpgrad.cli.finetune.job import Job
from dpgrad.cli.finetune.launch import on_first_rank
from dpgrad.cli.finetune.models import Model
from dpgrad.cli.finetune.output import saved_run
from dpgrad.cli.finetune.progress import Display, say
from dpgrad.cli.finetune.schedule import learning_rate
from dpgrad.cli.problems import Problem
from dpgrad.cli.tokens import Tokens
from dpgrad.training.evaluation import MOST_LOSS, Estimate

_UNIT = "record of the data file"
_TOKENS_ON_A_GPU = 1 << 14


def microbatch_for(job: Job, device: torch.device) -> int:
    """Few records would leave a GPU waiting for Python. Only a single process can halve what does not fit."""
    options = job.plan.options
    grows = job.plan.may_grow and device.type == "cuda" and not (dist.is_initialized() or options.compile)
    return int(max(options.micro_batch_size, grows * _TOKENS_ON_A_GPU // job.length))


class Tuning(nn.Module):
    """It is a module so that it can be a trial of a search, in which it says nothing."""

    def __init__(self, job: Job, loaded: Model, device: torch.device, engine: dpgrad.PrivacyEngine) -> None:
        super().__init__()
        plan, options = job.plan, job.plan.options
        self.loaded, self.module = loaded, loaded.module
        self.log: list[dict[str, float]] = []
        self._job, self._device, self._engine = job, device, engine
        self._unit, self._quiet = _UNIT if plan.users is None else "user", plan.searching is not None
        self._batched = functools.partial(collate, width=job.length if options.compile else None)
        self._autocast = torch.autocast(device.type, torch.bfloat16, enabled=options.precision == "bf16")
        if plan.past.report is not None:
            engine.account_for(plan.past.report, disjoint_data=options.disjoint_data)
        engine.account_for(loaded.module, disjoint_data=options.disjoint_data)
        seed = on_first_rank(lambda: saved_run(plan.output.folder)["id"])
        vocabulary = loaded.vocabulary() if options.audit else []
        self._canaries = Canaries(options.audit or 0, vocabulary, job.length, seed)

    def fit(self, rate: float) -> Estimate | float | None:
        """Train with this highest learning rate. Returns the loss on the evaluation records after that."""
        plan, options = self._job.plan, self._job.plan.options
        model, optimizer = self._made_private(rate)
        # Before a checkpoint's weights are loaded.
        self._untuned = self._losses(model, self._canaries.texts) if options.audit else None
        if plan.output.has_checkpoint:
            try:
                saved = self._engine.load_checkpoint(
                    path=plan.output.checkpoint, module=model, optimizer=optimizer
                )
            except ValueError as error:
                raise Problem(f"Cannot resume. {error}") from None
            self.log = saved.get("log", [])
            self._say(f"Resuming after step {optimizer.steps} of {plan.steps}.")
        if optimizer.noise_bands != plan.bands:
            self._say(
                f"Using {optimizer.noise_bands} noise bands, at multiplier {optimizer.noise_multiplier:.4f}."
            )
        for warning in self._engine.report(unit=self._unit)["warnings"]:
            self._say(f"Warning: {warning}")
        # The budget has no room for an evaluation at each resume.
        if not (self._quiet or (optimizer.steps and options.private_eval)):
            self._evaluate(
                model, optimizer.steps, "at the checkpoint" if optimizer.steps else "before training"
            )
        score = self._train(model, optimizer, rate)
        # Weights may be finite and still overflow. These tokens are nobody's.
        self._tuned = self._losses(model, [Tokens([1, 2], b"\1\1"), *self._canaries.texts])
        model.to_standard_module()
        return score

    def report(self) -> dict[str, Any]:
        if not self._tuned.isfinite().all():
            raise Problem(
                "The model gives NaN or inf after training, so it was not saved. Lower --lr, or check the "
                "starting model, and give a new folder as --output."
            )
        report = self._engine.report(unit=self._unit)
        report["warnings"] += filter(None, [self._job.plan.past.caveat])
        if self._untuned is None:
            return report
        return self._canaries.audited(report, self._untuned - self._tuned[1:])

    def _made_private(self, rate: float) -> tuple[Any, Any]:
        plan, options, canaries = self._job.plan, self._job.plan.options, self._canaries
        records = self._job.records + canaries.records()
        model, optimizer, _ = self._engine.make_private_with_epsilon(
            module=self.module,
            optimizer=torch.optim.AdamW(
                [p for p in self.module.parameters() if p.requires_grad], rate, fused=True
            ),
            data_loader=DataLoader(records, plan.batch_size, collate_fn=self._batched),  # type: ignore[arg-type]
            target_epsilon=options.epsilon,
            target_delta=plan.delta,
            steps=plan.steps,
            noise_bands=options.noise_bands,
            noise_window=options.noise_window,
            evaluations=plan.evaluating[2] if plan.evaluating else 0,
            max_grad_norm=options.max_grad_norm,
            max_physical_batch_size=microbatch_for(self._job, self._device),
            max_held_bytes=options.max_held_bytes,
            pad_batches=options.compile,
            user_ids=plan.users and plan.users + canaries.users(),
            max_records_per_user=plan.most_records,
        )
        return model, optimizer

    def _train(self, model: Any, optimizer: Any, rate: float) -> Estimate | float | None:
        plan, options, engine = self._job.plan, self._job.plan.options, self._engine

        def schedule() -> None:
            for group in optimizer.param_groups if optimizer.steps < plan.steps else ():
                group["lr"] = learning_rate(options, rate, optimizer.steps, plan.steps)

        done, score = optimizer.steps, None
        if done < plan.steps:
            self._say(
                "The first step takes longer: it checks that the model and its loss keep the records apart."
            )
        epsilon, lags = functools.partial(engine.get_epsilon, plan.delta), self._device.type == "cuda"
        with Display(self.log, done, plan.steps, epsilon, lags=lags, quiet=self._quiet) as progress:
            schedule()
            while optimizer.steps < plan.steps:
                for update in optimizer.updates(self._loss):
                    done = update.step
                    progress.add(update)
                    if done == plan.steps:
                        score = self._evaluate(model, done, "after training")
                    elif options.eval_every and done % options.eval_every == 0:
                        self._evaluate(model, done, f"after step {done}")
                    # Also at the end, so that no resume takes other steps than an exported model had.
                    if options.save_every and (done % options.save_every == 0 or done == plan.steps):
                        with plan.output.saving_checkpoint():
                            engine.save_checkpoint(
                                path=plan.output.checkpoint,
                                module=model,
                                optimizer=optimizer,
                                checkpoint_dict={"log": progress.log},
                            )
                    if done == plan.steps:
                        break
                    schedule()
        self.log = progress.log
        return score

    def _loss(self, model: Any, batch: dict[str, Any]) -> Any:
        with self._autocast:
            return dpgrad.lm_loss(model, batch | {"use_cache": False})

    def _losses(self, model: Any, records: list[Tokens]) -> Tensor:
        batched, size = (
            functools.partial(self._batched, device=self._device),
            self._job.plan.options.micro_batch_size,
        )
        with self._autocast:
            return record_losses(model, records, batched, size)

    def _evaluate(self, model: Any, step: int, moment: str) -> Estimate | float | None:
        plan, held_out = self._job.plan, self._job.held_out
        if not held_out:
            return None
        opening = f"Loss on {len(held_out)} evaluation records {moment}"
        if (
            not plan.options.private_eval
        ):  # These records are not protected, so their loss stays out of the folder.
            loss = float(self._losses(model, held_out).mean())
            self._say(f"{opening}: {loss:.4f}")
            return loss
        loader = DataLoader(held_out, collate_fn=self._batched)  # type: ignore[arg-type, var-annotated]
        with torch.compiler.set_stance("force_eager"):
            found = self._engine.evaluate(
                self._loss, loader, module=model, bounds=(0, MOST_LOSS), user_ids=plan.held_out_users
            )
        entry = {"eval_loss": found.mean, "eval_loss_error": found.standard_error}
        self.log.append({"step": step, **entry, "epsilon": self._engine.get_epsilon(plan.delta)})
        self._say(f"{opening}: {found.mean:.4f} ± {found.standard_error:.4f}")
        return found

    def _say(self, message: str) -> None:
        if not self._quiet:
            say(message)
