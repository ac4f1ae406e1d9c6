"""Losses as people write them. Each takes the model's output and the batch, and gives a scalar.

The model gives `[B, T, C]` scores. The batch has `tokens` `[B, T]` with -100 for padding, one `label` for
each record, and real-valued `targets` `[B, T, C]`.
"""

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import Bernoulli, Categorical, MultivariateNormal, Normal, kl_divergence
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.checkpoint import checkpoint

POSITIONS, CLASSES = 6, 4
WEIGHTS = [1.0, 30.0, 1.0, 2.0]
HONEST, COUPLING, MEANS = {}, {}, {}


def batch_of(records=7, seed=0, *, even=False, dtype=torch.float64):
    """With `even`, no record is short and no class is rare."""
    generator = torch.Generator().manual_seed(seed)
    tokens = torch.randint(1, CLASSES, (records, POSITIONS), generator=generator)
    lengths = torch.randint(POSITIONS if even else 2, POSITIONS + 1, (records, 1), generator=generator)
    return {
        "x": torch.randn(records, POSITIONS, 5, generator=generator).to(dtype),
        "tokens": tokens.masked_fill(torch.arange(POSITIONS) >= lengths, -100),
        "label": torch.randint(1 if even else CLASSES, (records,), generator=generator),
        "targets": torch.rand(records, POSITIONS, CLASSES, generator=generator).to(dtype),
    }


def model_for(dtype=torch.float64):
    return nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, CLASSES)).to(dtype)


def of_model(loss):
    return lambda model, batch: loss(model(batch["x"]), batch)


def listed(table):
    return lambda loss: table.setdefault(loss.__name__, loss)


honest, coupling = listed(HONEST), listed(COUPLING)


def by_token(out, b):
    return F.cross_entropy(out.transpose(1, 2), b["tokens"], reduction="none"), b["tokens"] != -100


def by_record(out, b):
    return F.cross_entropy(out[:, 0], b["label"], reduction="none")


@honest
def focal(out, b):
    losses = by_record(out, b)
    return (0.25 * (1 - torch.exp(-losses)) ** 2 * losses).mean()


@honest
def focal_with_alpha_by_class(out, b):
    log_p = F.log_softmax(out[:, 0], dim=1).gather(1, b["label"].view(-1, 1)).view(-1)
    alpha = out.new_tensor(WEIGHTS).gather(0, b["label"].data.view(-1))
    return (-1 * (1 - log_p.detach().exp()) ** 2 * log_p * alpha).mean()


@honest
def dice_per_image(out, b):
    p, t = out.sigmoid().view(out.size(0), -1), b["targets"].view(out.size(0), -1)
    return 1 - ((2 * (p * t).sum(1) + 1) / (p.sum(1) + t.sum(1) + 1)).sum() / out.size(0)


@honest
def dice_by_class_with_einsum(out, b):
    p, t = out.softmax(-1), F.one_hot(b["tokens"].clamp(min=0), CLASSES).to(out.dtype)
    overlap = torch.einsum("btc,btc->bc", p, t)
    return (1 - 2 * overlap / (torch.einsum("btc->bc", p) + t.sum(1) + 1e-6)).mean()


@honest
def ctc(out, b):
    scores = out.to(torch.promote_types(out.dtype, torch.float32)).log_softmax(-1).transpose(0, 1)
    lengths = (b["tokens"][:, :3] != -100).sum(1)
    return nn.CTCLoss()(scores, b["tokens"][:, :3].clamp(min=0), torch.full_like(lengths, POSITIONS), lengths)


@honest
def ctc_on_joined_targets(out, b):
    scores = out.to(torch.promote_types(out.dtype, torch.float32)).log_softmax(-1).permute(1, 0, 2)
    kept = b["tokens"][:, :3] != -100
    return F.ctc_loss(scores, b["tokens"][:, :3][kept], [POSITIONS] * len(out), kept.sum(1).tolist())


@honest
def distillation(out, b, temperature=2.0):
    with torch.no_grad():
        teacher = F.layer_norm(b["x"] @ b["x"].new_ones(5, CLASSES).tril(), [CLASSES])[:, 0]
    soft = F.kl_div(
        (out[:, 0] / temperature).log_softmax(-1), (teacher / temperature).softmax(-1), reduction="batchmean"
    )
    return 0.7 * temperature**2 * soft + 0.3 * F.cross_entropy(out[:, 0], b["label"])


@honest
def label_smoothing(out, b):
    return nn.CrossEntropyLoss(label_smoothing=0.1)(out.mean(1), b["label"])


@honest
def label_smoothing_by_hand(out, b):
    log_p = out[:, 0].log_softmax(-1)
    with torch.no_grad():
        wanted = torch.zeros_like(log_p).fill_(0.1 / 3)
        wanted.scatter_(1, b["label"].data.unsqueeze(1), 0.9)
    return torch.mean(torch.sum(-wanted * log_p, dim=-1))


@honest
def soft_targets(out, b):
    return F.cross_entropy(out[:, 0], b["targets"][:, 0].softmax(-1))


@honest
def elbo(out, b):
    mean, log_variance = out.chunk(2, -1)
    reconstruction = F.binary_cross_entropy(out.sigmoid(), b["targets"], reduction="sum")
    return (reconstruction - 0.5 * torch.sum(1 + log_variance - mean.pow(2) - log_variance.exp())) / len(out)


@honest
def elbo_with_distributions(out, b):
    posterior = Normal(out[..., :2], F.softplus(out[..., 2:]))
    likelihood = Bernoulli(logits=out).log_prob(b["targets"].round()).sum((1, 2))
    return (kl_divergence(posterior, Normal(0.0, 1.0)).sum((1, 2)) - likelihood).mean()


@honest
def triplets(out, b):
    return nn.TripletMarginLoss(margin=5.0)(*out[:, :3].unbind(1))


@honest
def negatives_within_the_record(out, b):
    vectors = F.normalize(out, dim=-1)
    scores = torch.bmm(vectors[:, 1:], vectors[:, :1].mT).squeeze(-1) / 0.5
    return F.cross_entropy(scores, torch.zeros(len(out), dtype=torch.long))


@honest
def cosine_pairs(out, b):
    return F.cosine_embedding_loss(out[:, 0], out[:, 1], (b["label"] % 2 * 2 - 1).to(out.dtype), margin=-1)


@honest
def diagonal_of_similarities(out, b):
    return (1 - (out[:, 0] @ out[:, 1].T).diag()).square().mean()


@honest
def discriminator(out, b):
    real, fake = out[:, 0, :1], out[:, 1, :1]
    scores, truth = torch.cat([real, fake]), torch.cat([torch.ones_like(real), torch.zeros_like(fake)])
    return F.binary_cross_entropy_with_logits(scores, truth)


@honest
def critic(out, b):
    return -torch.mean(out[:, 0]) + torch.mean(out[:, 1])


@honest
def hinge(out, b):
    return (F.relu(1 - out[:, 0]).mean() + F.relu(1 + out[:, 1]).mean()) / 2


@honest
def margins(out, b):
    scores = out[:, 0].to(torch.promote_types(out.dtype, torch.float32))
    ranking = F.margin_ranking_loss(
        scores[:, 0], scores[:, 1], torch.ones(len(out), dtype=scores.dtype), margin=3
    )
    return F.multi_margin_loss(scores, b["label"]) + ranking


@honest
def several_regressions(out, b):
    parts = [loss(out, b["targets"]) for loss in (F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss)]
    return torch.stack(parts) @ out.new_tensor([1.0, 0.5, 0.2, 2.0]) + sum(parts) / len(parts)


@honest
def counts_and_spreads(out, b):
    spread = F.gaussian_nll_loss(out[..., 0], b["targets"][..., 0], out[..., 1].exp())
    return F.poisson_nll_loss(out, b["targets"]) + spread


@honest
def pinball(out, b):
    errors = b["targets"] - out
    return torch.max(0.9 * errors, -0.1 * errors).mean()


@honest
def squared_norm(out, b):
    return torch.norm(out - b["targets"]) ** 2 / out.shape[0] + torch.norm(out, p=1) / out.numel()


@honest
def root_for_each_record(out, b):
    return (out - b["targets"]).square().flatten(1).mean(1).sqrt().mean()


@honest
def masked_mean_for_each_record(out, b):
    losses, mask = by_token(out, b)
    return ((losses * mask).sum(1) / mask.sum(1).clamp(min=1)).mean()


@honest
def masked_sum_over_the_records(out, b):
    losses, mask = by_token(out, b)
    return losses[mask].sum() / out.size(0)


@honest
def segments(out, b):
    losses, mask = by_token(out, b)
    rows = mask.nonzero()[:, 0]
    return (losses.new_zeros(len(out)).index_add(0, rows, losses[mask]) / mask.sum(1)).mean()


@honest
def picked_by_label(out, b):
    return -out[:, 0].log_softmax(-1)[torch.arange(len(out)), b["label"]].mean()


@honest
def at_the_last_token(out, b):
    last = (b["tokens"] != -100).sum(1) - 1
    flat = out.reshape(-1, CLASSES)[torch.arange(len(out)) * POSITIONS + last]
    return F.nll_loss(flat.log_softmax(-1), b["label"]) + out[range(len(out)), last].square().mean()


@honest
def loop_over_the_records(out, b):
    total = 0
    for scores, tokens in zip(out, b["tokens"], strict=True):
        total += F.cross_entropy(scores, tokens)
    return total / len(out)


@honest
def loop_into_a_tensor(out, b):
    losses = torch.zeros(len(out), dtype=out.dtype)
    for row, length in enumerate((b["tokens"] != -100).sum(1).tolist()):
        losses[row] = (out[row, :length] - b["targets"][row, :length]).abs().mean()
    return losses.mean()


@honest
def loop_over_own_lengths(out, b):
    lengths = (b["tokens"] != -100).sum(1).tolist()
    return torch.stack(
        [out[row, :length].square().sum() / length for row, length in enumerate(lengths)]
    ).mean()


@honest
def shared_covariance(out, b):
    scores = out[:, 0].to(torch.promote_types(out.dtype, torch.float32))
    normal = MultivariateNormal(scores, torch.eye(CLASSES, dtype=scores.dtype) + 0.5)
    return -normal.log_prob(b["targets"][:, 0].to(scores.dtype)).mean()


@honest
def loop_over_time(out, b):
    return sum(F.mse_loss(out[:, t], b["targets"][:, t]) for t in range(POSITIONS)) / POSITIONS


@honest
def sorted_by_length(out, b):
    lengths, order = (b["tokens"] != -100).sum(1).sort(descending=True)
    packed = (pack_padded_sequence(v[order], lengths, batch_first=True).data for v in (out, b["tokens"]))
    return F.cross_entropy(*packed, reduction="sum") / len(out)


@honest
def policy_gradient(out, b):
    policy = Categorical(logits=out[:, 0].float() if out.dtype == torch.bfloat16 else out[:, 0])
    return -(policy.log_prob(b["label"]) * (b["targets"][:, 0, 0] - 0.5) + 0.01 * policy.entropy()).mean()


@honest
def preferences(out, b):
    log_p = out.log_softmax(-1).gather(2, b["tokens"].clamp(min=0)[..., None]).squeeze(2)
    return -F.logsigmoid(0.1 * (log_p[:, :3].sum(-1) - log_p[:, 3:].sum(-1))).mean()


@honest
def structural_similarity(out, b):
    images = torch.stack([out, b["targets"]], 1)
    local = F.conv2d(F.pad(images, (1, 1, 1, 1), mode="reflect"), out.new_ones(2, 1, 3, 3) / 9, groups=2)
    small = F.interpolate(F.max_pool2d(local, 2), scale_factor=2.0)
    smoothness = (out[:, 1:] - out[:, :-1]).abs().mean()
    return (1 - 2 * small[:, 0] * small[:, 1] / (small.square().sum(1) + 0.1)).mean() + smoothness


@honest
def spectral(out, b):
    wide = torch.promote_types(out.dtype, torch.float32)
    return (torch.fft.rfft(out.to(wide), dim=1) - torch.fft.rfft(b["targets"].to(wide), dim=1)).abs().mean()


@honest
def changed_in_place(out, b):
    targets = b["targets"].clone()
    targets[b["tokens"] == -100] = 0
    targets[..., 0] = 1
    out = out * 1
    out[:, 0] *= 2
    return out.sub_(targets).pow(2).mean()


@honest
def logged_on_the_way(out, b):
    correct = (out[:, 0].argmax(1) == b["label"]).sum().item()
    first = by_record(out, b).sum() / len(out)
    assert 0 <= correct <= len(out) and first.item() > 0 and torch.isfinite(first)
    return (first + F.mse_loss(out, b["targets"])) / 2 + out.detach().std() * 0


@honest
def by_a_reciprocal(out, b):
    return (0.3 / len(out)) * by_record(out, b).sum()


@honest
def checkpointed(out, b):
    return checkpoint(lambda o: F.cross_entropy(o.tanh().mT, b["tokens"]), out, use_reentrant=False)


@coupling
def token_mean(out, b):
    losses, mask = by_token(out, b)
    return (losses * mask).sum() / mask.sum()


@coupling
def token_mean_by_item(out, b):
    losses, mask = by_token(out, b)
    return (losses * mask).sum() / mask.sum().item()


@coupling
def token_mean_by_a_reciprocal(out, b):
    losses, mask = by_token(out, b)
    share = 1 / (int(mask.sum()) + 1e-8)
    return (losses * mask * share).sum()


@coupling
def token_mean_by_selection(out, b):
    losses, mask = by_token(out, b)
    return losses[mask].mean()


@coupling
def token_mean_by_its_length(out, b):
    losses, mask = by_token(out, b)
    kept = losses.masked_select(mask)
    return kept.sum() / len(kept)


@coupling
def token_mean_by_a_list(out, b):
    losses, mask = by_token(out, b)
    return losses.sum() / sum(mask.sum(1).tolist())


@coupling
def masked_regression(out, b):
    mask = b["tokens"] != -100
    return F.mse_loss(out[mask], b["targets"][mask])


@coupling
def normalised_weights(out, b):
    weights = out.new_tensor(WEIGHTS)[b["label"]]
    return (by_record(out, b) * weights).sum() / weights.sum()


@coupling
def weights_from_the_batch(out, b):
    weights = 1 / torch.bincount(b["label"], minlength=CLASSES).clamp(min=1)
    return F.cross_entropy(out[:, 0], b["label"], weight=weights.to(out.dtype))


@coupling
def mean_for_each_class(out, b):
    losses = by_record(out, b)
    return sum(losses[b["label"] == label].mean() for label in b["label"].unique())


@coupling
def in_batch_negatives(out, b):
    return F.cross_entropy(out[:, 0] @ out[:, 1].T, torch.arange(len(out)))


@coupling
def hardest_negative(out, b):
    distances = torch.cdist(out[:, 0].float(), out[:, 1].float())
    return F.relu(distances.diag() - distances.min(1).values + 1).mean()


@coupling
def the_next_record_as_negative(out, b):
    return F.triplet_margin_loss(out[:, 0], out[:, 1], out[:, 1].roll(1, 0))


@coupling
def root_of_the_mean(out, b):
    return torch.sqrt(F.mse_loss(out, b["targets"]))


@coupling
def dice_over_the_batch(out, b):
    p, t = out.sigmoid().view(-1), b["targets"].view(-1)
    return 1 - 2 * (p * t).sum() / (p.sum() + t.sum())


@coupling
def hardest_examples(out, b):
    return by_record(out, b).topk(len(out) // 2).values.mean()


@coupling
def hardest_examples_by_sorting(out, b):
    return by_record(out, b).sort(descending=True).values[:3].sum() / len(out)


@coupling
def standardised_advantages(out, b):
    rewards = b["targets"][:, 0, 0]
    return (by_record(out, b) * (rewards - rewards.mean())).mean()


@coupling
def advantages_by_item(out, b):
    rewards = b["targets"][:, 0, 0]
    return (by_record(out, b) * (rewards - rewards.mean().item())).mean()


@coupling
def balanced_by_its_own_value(out, b):
    loss = by_record(out, b).mean()
    return loss / loss.detach()


@coupling
def variance_of_the_batch(out, b):
    return by_record(out, b).mean() + 0 * F.relu(1 - out.std(0)).mean()


@coupling
def entropy_of_the_mean(out, b):
    usage = out.softmax(-1).mean((0, 1))
    return by_record(out, b).mean() + (usage * usage.log()).sum()


@coupling
def partial_likelihood(out, b):
    risks = out[:, 0, 0][b["targets"][:, 0, 0].argsort()]
    return -(risks - risks.logcumsumexp(0)).mean()


@coupling
def written_into_a_buffer(out, b):
    stats = torch.zeros(2, dtype=out.dtype)
    stats[:1].copy_(b["targets"].amax())
    return by_record(out, b).mean() * stats[0]


@coupling
def a_sum(out, b):
    return F.cross_entropy(out[:, 0], b["label"], reduction="sum")


@coupling
def half_a_sum(out, b):
    return 0.5 * (out - b["targets"]).square().sum()


@coupling
def a_mean_and_a_sum(out, b):
    return F.mse_loss(out, b["targets"]) + out.square().sum()


@coupling
def a_mean_times_the_rows(out, b):
    return by_record(out, b).mean() * len(out)


def _within_records(out, b, weights=None):
    losses = F.cross_entropy(out.transpose(1, 2), b["tokens"], weights, reduction="none")
    return (losses.sum(1) / (b["tokens"] != -100).sum(1)).mean()


def _weighted(out, b):
    return _within_records(out, b, out.new_tensor(WEIGHTS))


def _selected(out, b):
    mask = b["tokens"] != -100
    return F.cross_entropy(out[mask], b["tokens"][mask])


def _packed(out, b):
    lengths = (b["tokens"] != -100).sum(1)
    packed = (
        pack_padded_sequence(v, lengths, batch_first=True, enforce_sorted=False) for v in (out, b["tokens"])
    )
    return F.cross_entropy(*(sequence.data for sequence in packed))


# torch's mean losses, each with the per-record loss that it is taken as.
MEANS |= {
    "flattened": (lambda o, b: F.cross_entropy(o.view(-1, CLASSES), b["tokens"].view(-1)), _within_records),
    "classes second": (lambda o, b: nn.CrossEntropyLoss()(o.permute(0, 2, 1), b["tokens"]), _within_records),
    "time first": (
        lambda o, b: F.cross_entropy(o.transpose(0, 1).reshape(-1, CLASSES), b["tokens"].T.flatten()),
        _within_records,
    ),
    "another ignore_index": (
        lambda o, b: nn.NLLLoss(ignore_index=0)(
            o.log_softmax(-1).flatten(0, 1), b["tokens"].clamp(min=0).flatten()
        ),
        _within_records,
    ),
    "weighted tokens": (
        lambda o, b: F.cross_entropy(o.flatten(0, 1), b["tokens"].flatten(), o.new_tensor(WEIGHTS)),
        _weighted,
    ),
    "weighted classes": (
        lambda o, b: nn.CrossEntropyLoss(o.new_tensor(WEIGHTS))(o[:, 0], b["label"]),
        lambda o, b: (by_record(o, b) * o.new_tensor(WEIGHTS)[b["label"]]).mean(),
    ),
    "selected": (_selected, _within_records),
    "packed": (_packed, _within_records),
}


def assert_small(x):
    """pytest would rewrite it in a test's own file."""
    assert x.max() < 100
