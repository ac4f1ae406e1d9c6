"""The loader that Lightning sees. It has one batch for each update, so Lightning counts updates."""

from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import DataLoader


class LogicalBatches:
    """Yields each one's first microbatch. It is no `DataLoader`, so Lightning adds no sampler to it."""

    def __init__(self, loader: DataLoader[Any], steps: int, begin: Callable[["LogicalBatches"], Any]) -> None:
        self.loader, self.dataset, self.batch_size = loader, loader.dataset, loader.batch_size
        self._steps, self._begin = steps, begin

    def __len__(self) -> int:
        return self._steps

    def __iter__(self) -> Iterator[Any]:
        return (self._begin(self) for _ in range(self._steps))

    @property
    def worker_init_fn(self) -> Any:
        return self.loader.worker_init_fn

    @worker_init_fn.setter
    def worker_init_fn(self, function: Any) -> None:
        """As `seed_everything(workers=True)` asks."""
        self.loader.worker_init_fn = function

    def state_dict(self) -> dict[str, Any]:
        """Draws are independent, so an epoch can be resumed anywhere."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass
