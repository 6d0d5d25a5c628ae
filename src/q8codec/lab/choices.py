"""Which schemes and GGML types the command's options ask for."""

import itertools
from collections.abc import Sequence
from typing import Any

from q8codec.lab.comparison import default_granularities
from q8codec.lab.ggml_types import TYPES, types_named
from q8codec.lab.scheme import MAPPINGS, Granularity, Mapping, Scheme

# Each type costs a compilation and a search, so a plain run takes only the commonest.
_USUAL_TYPES = "Q4_0", "Q4_1", "Q4_K", "Q6_K"


class Choices:
    """An empty sequence leaves a choice to the lab. `shared` has the other fields of `Scheme`.

    Bad choices are refused here, before any long work.
    """

    def __init__(
        self,
        bits: Sequence[int],
        mapping: Sequence[Mapping],
        granularity: Sequence[Granularity],
        types: Sequence[str],
        **shared: Any,
    ) -> None:
        self._bits, self._mappings, self._granularities = bits, mapping, granularity
        self._shared = shared
        self.schemes(rows=2)
        named = [type.name for type in types_named(name for name in types if name.lower() != "all")]
        wants_all = "all" in map(str.lower, types)
        # A type that was not asked for by name is left out if it cannot hold the values.
        self.types_are_named = bool(types) and not wants_all
        if wants_all:
            self.types = list(TYPES)
        elif types:
            self.types = named
        elif bits:
            self.types = [name for name, type in TYPES.items() if type.bits in bits]
        else:
            self.types = list(_USUAL_TYPES)

    def schemes(self, rows: int) -> list[Scheme]:
        """Every combination, for a tensor with this many rows."""
        # A given range is the same for every group.
        usual = ("tensor",) if self._shared["range"] else default_granularities(rows)
        combinations = itertools.product(
            self._bits or [Scheme.bits], self._granularities or usual, self._mappings or MAPPINGS
        )
        return [
            Scheme(bits=bits, granularity=granularity, mapping=mapping, **self._shared)
            for bits, granularity, mapping in dict.fromkeys(combinations)
        ]
