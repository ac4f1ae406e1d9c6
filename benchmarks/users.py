"""Times the set-up for a million records from 100,000 users, and a draw from them and from a hundredth."""

import time

from torch.utils.data import DataLoader

from dpgrad.mechanism.randomness import Randomness, new_secret
from dpgrad.mechanism.sampling import BatchIndex, LogicalBatch
from dpgrad.mechanism.shares import shares
from dpgrad.training.records import sampling_for

DRAWN, DRAWS = 256, 200


def main() -> None:
    key = Randomness(*new_secret(), secure=False)
    for users in (100_000, 1000):
        ids = [f"user-{row % users}" for row in range(10 * users)]
        loader = DataLoader(ids, DRAWN)  # type: ignore[arg-type,var-annotated]
        start = time.perf_counter()
        sampling = sampling_for(loader, poisson=True, user_ids=ids, most_records=4)
        ready = time.perf_counter()
        for number in range(DRAWS):
            shares(LogicalBatch.made(sampling, BatchIndex(number, 0, 0), key), 0, 1, 16)
        each = (time.perf_counter() - ready) / DRAWS
        print(
            f"{len(ids):,} records, {users:,} users: set-up {ready - start:.2f} s, a draw {1000 * each:.1f} "
            "ms"
        )


if __name__ == "__main__":
    main()
