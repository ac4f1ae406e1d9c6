"""Which rows of a forward pass are clipped as one: those of a record, and the records of a user."""

from collections import Counter, defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from dpgrad.forms import Alike, Form, by_units


class Grouping:
    """Row r is one of the record `records[r]`, and record i is one of the unit `units[i]`.

    Any record beyond `units` is padding, and a unit by itself.
    """

    def __init__(self, records: Sequence[int], units: Sequence[int]) -> None:
        self.records, self.real_records = tuple(records), len(units)
        rows_each = Counter(records)
        self.record_count, self.is_even = len(rows_each), len(set(rows_each.values())) == 1
        rows_of: dict[int, list[int]] = defaultdict(list)
        for row, record in enumerate(records):
            rows_of[units[record] if record < len(units) else -1 - record].append(row)
        by_size: dict[int, list[int]] = defaultdict(list)
        for unit, rows in rows_of.items():
            by_size[len(rows)].append(unit)
        order, owned = [unit for alike in by_size.values() for unit in alike], Counter(units)
        # From here on, a unit is known by its place in the forms.
        self.real = [place for place, unit in enumerate(order) if unit >= 0]
        self.records_each = [owned[unit] or 1 for unit in order]
        self._rows = {size: [row for u in alike for row in rows_of[u]] for size, alike in by_size.items()}
        self._kinds: dict[torch.device, list[Alike]] = {}

    def applied(self, form: Form, device: torch.device) -> Form:
        """The rows' form as that of the units."""
        if device not in self._kinds:
            self._kinds[device] = [
                Alike(len(rows) // size, size, _index(rows, device)) for size, rows in self._rows.items()
            ]
        return by_units(form, self._kinds[device])


def _index(rows: list[int], device: torch.device) -> slice | Tensor:
    """A slice where that will do, because it copies nothing."""
    if rows == list(range(rows[0], rows[0] + len(rows))):
        return slice(rows[0], rows[0] + len(rows))
    return torch.tensor(rows, device="cpu").to(device, non_blocking=True)
