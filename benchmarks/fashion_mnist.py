"""Trains Tramèr and Boneh's Tanh network on Fashion-MNIST, with their settings for epsilon 3."""

import argparse
import gzip
import struct
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.step.workloads import small_cnn
from dpgrad import PrivacyEngine

DELTA = 1e-5


class Batches(TensorDataset):
    """Indexes the tensors once per batch, which is much faster than stacking single records."""

    def __getitems__(self, indices: list[int]) -> tuple[Tensor, ...]:
        return tuple(tensor[indices] for tensor in self.tensors)

    def loader(self, batch_size: int) -> DataLoader[tuple[Tensor, ...]]:
        return DataLoader(self, batch_size, shuffle=True, collate_fn=tuple)


@torch.no_grad()
def accuracy(model: nn.Module, data: TensorDataset) -> float:
    inputs, labels = data.tensors
    model.eval()
    guesses = torch.cat([model(part).argmax(1) for part in inputs.split(500)])
    model.train()
    return (guesses == labels).double().mean().item()


def read_idx(path: Path) -> Tensor:
    content = bytearray(gzip.decompress(path.read_bytes()))
    shape = struct.unpack_from(f">{content[3]}I", content, 4)
    return torch.frombuffer(content, dtype=torch.uint8, offset=4 + 4 * len(shape)).view(shape)


def read_split(folder: Path, name: str) -> Batches:
    images = read_idx(folder / f"{name}-images-idx3-ubyte.gz")
    return Batches(images[:, None] / 255, read_idx(folder / f"{name}-labels-idx1-ubyte.gz").long())


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fashion_mnist", description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of the four *-ubyte.gz files")
    parser.add_argument("--epochs", type=int, default=40)
    parser.add_argument("--seed", type=int, default=0, help="of the first weights, the batches and the noise")
    options = parser.parse_args()
    try:
        train, test = read_split(options.data, "train"), read_split(options.data, "t10k")
    except OSError as error:
        parser.error(f"{error}. Debian's dataset-fashion-mnist has the files.")

    torch.manual_seed(options.seed)
    model = small_cnn().to(memory_format=torch.channels_last)  # Pooling is faster in this layout.
    engine = PrivacyEngine()
    model, optimizer, loader = engine.make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=4, momentum=0.9),
        data_loader=train.loader(2048),
        noise_multiplier=2.15,
        max_grad_norm=0.1,
        max_physical_batch_size=256,
        noise_generator=torch.Generator().manual_seed(options.seed),  # Only because the data is public.
    )
    for epoch in range(1, options.epochs + 1):
        for images, labels in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()
        epsilon = engine.get_epsilon(DELTA)
        print(
            f"epoch {epoch}: test accuracy {accuracy(model, test):.2%} at epsilon {epsilon:.2f}", flush=True
        )


if __name__ == "__main__":
    main()
