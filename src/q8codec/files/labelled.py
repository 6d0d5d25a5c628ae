"""A tensor's bytes as an array that keeps its label when it is joined to others.

Bytes with no label stand for Q8_0, and NumPy drops a dtype's metadata when it joins arrays. Without
this, experts of MXFP4 that were stacked would be written as Q8_0.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from q8codec.codec.arrays import BYTE, Array, Label, label_of

_JOINS = (np.concatenate, np.stack, np.vstack, np.hstack, np.append)
MIXED = Label("mixed", None, big_endian=False)


class RawBytes(np.ndarray[Any, Any]):
    def __array_function__(
        self,
        func: Callable[..., Any],
        types: Iterable[type],
        args: Iterable[Any],
        kwargs: Mapping[str, Any],
    ) -> Any:
        result = super().__array_function__(func, types, args, kwargs)
        if func not in _JOINS or result.dtype != BYTE:
            return result
        labels = _labels_in([*args, *kwargs.values()])
        return labelled(result, labels.pop() if len(labels) == 1 else MIXED) if labels else result

    def __array_wrap__(self, array: Array, context: Any = None, return_scalar: bool = False) -> Any:
        """What arithmetic gives is no longer a tensor's bytes."""
        return array.view(np.ndarray)[()]


def _labels_in(value: object) -> set[Label]:
    if isinstance(value, list | tuple):
        return {label for item in value for label in _labels_in(item)}
    label = label_of(value) if isinstance(value, np.ndarray) else None
    return {label} if label else set()


def labelled(data: Array, label: Label) -> Array:
    return data.view(label.dtype, RawBytes)
