"""Says which of a source's tensors an output does not hold."""

from collections import defaultdict
from collections.abc import Mapping, Sequence


def first_of(names: Sequence[str]) -> str:
    return repr(names[0]) + f" and {len(names) - 1:,} more" * (len(names) > 1)


def left_out_notes(left_out: Mapping[str, str]) -> list[str]:
    """A note for each kind of tensor, given the kind of each."""
    names = defaultdict(list)
    for name, what in left_out.items():
        names[what].append(name)
    return [f"left out {what}: {first_of(group)}" for what, group in names.items()]
