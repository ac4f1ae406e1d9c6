# %% [markdown]
# # A sampler for your own layer
#
# Your model of sensor readings has a layer that dpgrad has never seen. This tutorial trains it as it is,
# then writes a rule for it, and proves the rule and the loss right with `check`. It takes seconds.

# %%
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import dpgrad

torch.manual_seed(0)


class Mixer(nn.Module):
    """Mixes the channels of each time step, and adds the result to them: x + x W."""

    def __init__(self, channels):
        super().__init__()
        self.weight = nn.Parameter(0.1 * torch.randn(channels, channels))

    def forward(self, readings):  # [records, time, channels]
        return readings + readings @ self.weight


readings = torch.randn(2000, 6, 8)
faulty = (readings[:, :, 0].sum(1) > 1).long()
model = nn.Sequential(Mixer(8), nn.Tanh(), nn.Flatten(), nn.Linear(6 * 8, 2))
batch = readings[:8], faulty[:8]

# %% [markdown]
# ## Without a rule
#
# `check` compares a private step with a loop over single records, and lists how each layer is handled.
# `Mixer` already passes: dpgrad tries it on made-up values, and finds that its gradient is a Linear's. A rule
# of your own serves where none fits, and a weight would otherwise be copied for each record.

# %%
assert dpgrad.check(model, F.cross_entropy, batch).ok

# %% [markdown]
# ## A gradient sampler
#
# A sampler gets the layer, the list of its inputs, and the gradient of the loss at its output (the
# backprops). It returns each record's gradient for each parameter. For `x W`, that is the outer product of
# input and backprop, summed over time but not over records.
#
# This first attempt has the two factors the wrong way round. The shape is right, because the weight is
# square.


# %%
@dpgrad.register_grad_sampler(Mixer)
def transposed_by_mistake(layer, activations, backprops):
    return {layer.weight: torch.einsum("bti,bto->boi", activations[0], backprops)}


assert not dpgrad.check(model, F.cross_entropy, batch).ok

# %% [markdown]
# Training would have refused it too, at the first batch. Registering again replaces it.


# %%
@dpgrad.register_grad_sampler(Mixer)
def mixer_gradients(layer, activations, backprops):
    return {layer.weight: torch.einsum("bti,bto->bio", activations[0], backprops)}


assert dpgrad.check(model, F.cross_entropy, batch).ok

# %% [markdown]
# ## Without building the gradients
#
# For a wide layer, one matrix per record is too much memory. Return the two factors as a form instead, as
# the built-in rules do. dpgrad derives the norms and the clipped sum from it, by the cheapest route.
# (If you have a formula for the norms alone, `register_norm_sampler` takes that.)


# %%
@dpgrad.register_form_sampler(Mixer)
def mixer_form(layer, activations, backprops):
    return {layer.weight: dpgrad.OuterForm(activations[0], backprops)}


assert dpgrad.check(model, F.cross_entropy, batch).ok

# %% [markdown]
# `norm_grad_sample` runs a layer's rule by hand, which helps while you write one.

# %%
inputs, backprops = torch.randn(3, 6, 8), torch.randn(3, 6, 8)
norms = dpgrad.norm_grad_sample(model[0], [inputs], backprops)[model[0].weight]
torch.testing.assert_close(norms, (inputs.mT @ backprops).flatten(1).norm(dim=1))

# %% [markdown]
# ## Check the loss too
#
# A loss must be a mean of per-record terms. Faults are rare here, so you might weight the classes. But
# PyTorch then divides by the sum of the batch's weights, and one record's label changes every other record's
# gradient.

# %%
class_weights = torch.tensor([1.0, 2.0])
assert not dpgrad.check(model, nn.CrossEntropyLoss(class_weights), batch).ok

# %% [markdown]
# Weight each record's loss, and take a plain mean. Training would make that change itself, with a warning.


# %%
def weighted_loss(logits, labels):
    return F.cross_entropy(logits, labels, class_weights, reduction="none").mean()


assert dpgrad.check(model, weighted_loss, batch).ok

# %% [markdown]
# ## Train

# %%
engine = dpgrad.PrivacyEngine()
model, optimizer, loader = engine.make_private_with_epsilon(
    module=model,
    optimizer=torch.optim.Adam(model.parameters(), lr=0.02),
    data_loader=DataLoader(TensorDataset(readings[:1600], faulty[:1600]), batch_size=200),
    target_epsilon=3.0,
    target_delta=1e-5,
    epochs=10,
    max_grad_norm=1.0,
)
for _ in range(10):
    for inputs, labels in loader:
        optimizer.zero_grad()
        weighted_loss(model(inputs), labels).backward()
        optimizer.step()

with torch.no_grad():
    accuracy = (model(readings[1600:]).argmax(1) == faulty[1600:]).float().mean().item()
print(f"Test accuracy {accuracy:.1%} at epsilon {engine.get_epsilon(1e-5):.2f}")
