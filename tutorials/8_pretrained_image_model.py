# %% [markdown]
# # A pretrained image model
#
# With a few thousand private photos, a model that has seen ImageNet does far better than a new one. Nearly
# all such models have BatchNorm, which in training mode lets the photos of a batch affect each other. There
# are two ways out, and this tutorial measures both: freeze the statistics, or put GroupNorm in their place.
#
# It needs `pip install timm`, and Fashion-MNIST (Xiao, Rasul and Vollgraf) as in tutorial 5.

# %%
import gzip
import os
from pathlib import Path

import matplotlib.pyplot as plt
import timm
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset

from dpgrad import ModuleValidator, PrivacyEngine

SHORT = os.environ.get("DPGRAD_TUTORIAL") == "short"
FOLDER = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))
device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)


def read(name, header):
    content = bytearray(gzip.decompress((FOLDER / name).read_bytes()))
    return torch.frombuffer(content, dtype=torch.uint8, offset=header)


def photos(split, count):
    if SHORT:  # Dark and bright ones.
        labels = torch.randint(2, (400,))
        images = torch.rand(400, 1, 8, 8) / 4 + labels.view(-1, 1, 1, 1)
    else:
        images = read(f"{split}-images-idx3-ubyte.gz", 16).view(-1, 1, 28, 28)[:count] / 255
        labels = read(f"{split}-labels-idx1-ubyte.gz", 8)[:count].long()
        images = F.interpolate(images, 64, mode="bilinear")
    # ImageNet's mean and deviation are public. Those of the private photos would leak.
    return TensorDataset(((images - 0.45) / 0.225).expand(-1, 3, -1, -1), labels)


train, test = photos("train", 5000), photos("t10k", 2000)


def resnet():
    name = "test_resnet" if SHORT else "resnet18.a1_in1k"
    return timm.create_model(name, pretrained=not SHORT, num_classes=10)


# %% [markdown]
# ## Two remedies
#
# `freeze_batch_norm` keeps each BatchNorm in eval mode, also when `model.train()` is called. It then uses
# ImageNet's statistics, so the model computes what it did before. `fix` throws those away.

# %%
print(ModuleValidator.validate(resnet())[0])
models = {
    "frozen statistics": ModuleValidator.freeze_batch_norm(resnet()),
    "GroupNorm": ModuleValidator.fix(resnet()),
}

# %% [markdown]
# ## Train
#
# Every trainable weight gets noise, so train few: the new head, and the norms' scales and shifts. The test
# photos are taken to be public. Each run has a budget of its own, so to publish both would cost both.

# %%
EPOCHS, DELTA = 3, 1e-5


def loss_fn(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


@torch.no_grad()
def accuracy(model):
    model.eval()
    images, labels = test.tensors
    guesses = torch.cat([model(part.to(device)).argmax(1).cpu() for part in images.split(250)])
    return (guesses == labels).float().mean().item()


def fine_tune(model):
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(parameter.ndim == 1 or name.startswith("fc."))
    model, optimizer, loader = PrivacyEngine().make_private_with_epsilon(
        module=model.to(device),
        optimizer=torch.optim.Adam([p for p in model.parameters() if p.requires_grad], lr=0.01),
        data_loader=DataLoader(train, batch_size=50 if SHORT else 250),
        target_epsilon=3.0,
        target_delta=DELTA,
        epochs=EPOCHS,
        max_grad_norm=1.0,
        max_physical_batch_size=64,
    )
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS * len(loader))
    for _ in range(EPOCHS):
        model.train()
        for _ in optimizer.updates(loss_fn):
            scheduler.step()
        yield accuracy(model)


accuracies = {name: list(fine_tune(model)) for name, model in models.items()}
for name, each in accuracies.items():
    print(f"{name}: {each[-1]:.1%} at epsilon 3")
    plt.plot(range(1, EPOCHS + 1), each, marker="o", label=name)
plt.gca().set(xlabel="epoch", ylabel="test accuracy", title="A pretrained ResNet-18 at epsilon 3")
plt.legend()
plt.show()

# %% [markdown]
# One run gave 79.1% with frozen statistics, and 60.4% with GroupNorm.
#
# ## Save
#
# The model with frozen statistics still has timm's keys, so `timm.create_model` can load it without dpgrad.

# %%
output = Path("out/pretrained-images")
output.mkdir(parents=True, exist_ok=True)
torch.save(models["frozen statistics"].state_dict(), output / "weights.pt")
print(f"Saved to {output}")
