"""Fuzzes the reading of `q8 edit`'s values and sizes. It needs atheris.

python scripts/fuzz_values.py -max_total_time=900
"""

import sys
from contextlib import suppress

import atheris

with atheris.instrument_imports(include=["q8codec.files.gguf", "q8codec.writing.destination"]):
    from q8codec.errors import DataError
    from q8codec.files.gguf.schema import LITTLE, ValueType, text_of
    from q8codec.llama_cpp.key_types import KeyType, Spelled, fitted
    from q8codec.writing.destination import byte_count

SCALARS = [KeyType(kind) for kind in ValueType if kind != ValueType.ARRAY]
KINDS = [None, *SCALARS, *(KeyType(kind, is_array=True) for kind in ValueType)]


def read_a_value(data):
    """Text is refused with a DataError, or gives a value of the type that was asked for."""
    kind, text = KINDS[sum(data[:1]) % len(KINDS)], text_of(data[1:])
    with suppress(DataError):
        assert byte_count(text) > 0
    with suppress(DataError):
        entry = fitted(Spelled(text), kind, LITTLE)
        entry.decode()
        assert kind in (None, KeyType.of(entry))


if __name__ == "__main__":
    atheris.Setup(sys.argv, read_a_value)
    atheris.Fuzz()
