"""Users, and records with several rows: the data, the losses, and the reference loop for them."""

import torch
import torch.nn.functional as F

from tests.support import reference

IDS = ["ann", "bo", "ann", "cy", "di", "cy", "ann", "ed", "cy", "bo", "ann", "fay"]


def user_gradients(gradients, ids):
    """The mean of each user's records' gradients, as `reference.record_gradients` gives those."""
    owned = [[row for row, own in enumerate(ids) if own == user] for user in dict.fromkeys(ids)]
    return {name: torch.stack([g[rows].mean(0) for rows in owned]) for name, g in gradients.items()}


def assert_exact(
    model, loss_fn, batch, ids=IDS, *tolerance, parallelise=lambda model: model, epochs=1, **options
):
    """A step on all users, with all their records, equals the loop over them."""
    gradients, users = user_gradients(reference.record_gradients(model, loss_fn, batch), ids), len(set(ids))
    bound = reference.norms_of(gradients).median().item()
    options = {"max_records_per_user": max(map(list(ids).count, ids)), "user_ids": ids} | options
    made = reference.made_private(parallelise(model), batch, bound, batch_size=users, **options)
    for _ in range(epochs):
        reference.run_epoch(*made, loss_fn)
    scale = users if options.get("loss_reduction", "mean") == "mean" else 1
    found = {name: scale * gradient for name, gradient in reference.gradients_of(made[0]).items()}
    reference.assert_close(found, reference.clipped_sum(gradients, bound), *tolerance)


def stacked(*batches):
    """Each record with one view from each batch, `[records, views, ...]`."""
    return {key: torch.stack([batch[key] for batch in batches], 1) for key in batches[0]}


def flattened_views(model, batch):
    return model(**{key: values.flatten(0, 1) for key, values in batch.items()}).loss


def preference(model, rows):
    """The chosen answers come first, and then the rejected ones."""
    logits = model(rows["input_ids"], attention_mask=rows["attention_mask"]).logits[:, :-1]
    chosen, rejected = F.cross_entropy(logits.mT, rows["labels"][:, 1:], reduction="none").sum(1).chunk(2)
    return -F.logsigmoid(0.1 * (rejected - chosen)).mean()


def joined_pairs(model, batch):
    return preference(model, {key: torch.cat([both[:, 0], both[:, 1]]) for key, both in batch.items()})
