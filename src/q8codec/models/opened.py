"""`open_gguf`, and the `Model` and `Tensor` that it gives to callers."""

import copy
import reprlib
from collections.abc import Iterator, Mapping, Sequence, ValuesView
from pathlib import Path
from types import EllipsisType
from typing import Any, Self, SupportsIndex, TypeAlias, cast

import numpy as np
from numpy.typing import DTypeLike, NDArray

from q8codec.codec.array_types import FloatType, SupportsArray
from q8codec.codec.labels import for_caller
from q8codec.errors import DataError
from q8codec.files.opening import open_model
from q8codec.files.source import Source, Tensors
from q8codec.files.tensor import StoredTensor
from q8codec.files.types import TensorType
from q8codec.files.values import decoded_dtype, values_at, values_of
from q8codec.storage.identify import Format
from q8codec.storage.stores import PathLike, Store

_Index: TypeAlias = SupportsIndex | slice | Sequence[int] | SupportsArray | EllipsisType


class Tensor:
    """A tensor of an open model. Nothing is read until you ask for its values or bytes.

    `len(tensor)` and `np.asarray(tensor)` work as they do on an array. A tensor can be pickled:
    the copy opens the file when it first reads, and raises `FileError` if the file has changed.

    Example:
        >>> with q8codec.open_gguf("fixtures/models/tiny-q8.gguf") as model:
        ...     tensor = model.tensors["token_embd.weight"]
        ...     print(tensor.type, tensor.shape, tensor.raw.shape, tensor[[3, 7]].shape)
        Q8_0 (256, 64) (256, 68) (2, 64)
    """

    __slots__ = ("_stored",)

    def __init__(self, stored: StoredTensor) -> None:
        self._stored = stored

    @property
    def name(self) -> str:
        """The name in the file."""
        return self._stored.name

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the values in NumPy's order, which is the reverse of ggml's."""
        return self._stored.shape

    @property
    def ndim(self) -> int:
        """The number of dimensions."""
        return len(self._stored.shape)

    @property
    def size(self) -> int:
        """The number of values."""
        return self._stored.size

    @property
    def type(self) -> TensorType:
        """The stored type, as a string such as "Q8_0". `type.id` is GGML's number for it."""
        return self._stored.type

    @property
    def dtype(self) -> np.dtype[Any]:
        """The dtype of the decoded values: float32, except for integers and F64."""
        return decoded_dtype(self._stored)

    @property
    def nbytes(self) -> int:
        """The size of the stored bytes."""
        return self._stored.nbytes

    @property
    def path(self) -> Path | str:
        """The file that holds the bytes: in a split model, this tensor's own shard.

        It is an absolute `Path`, or the address of a file that is read remotely.
        """
        return cast(Path | str, self._stored.store.address)

    @property
    def offset(self) -> int:
        """Where the bytes start, counted from the first byte of `path`."""
        return self._stored.offset

    @property
    def raw(self) -> NDArray[Any]:
        """The stored bytes, mapped and read-only, in the shape (..., bytes in a row).

        They stay valid after the model is closed. Those of Q8_0 are uint8. Those of any other type
        have a one-byte dtype that names it, so that `decode` and `write_gguf` know it whatever
        NumPy did with them. `raw.view(np.uint8)` gives plain bytes.
        """
        return for_caller(self._stored.raw)

    def decode(self, dtype: FloatType = np.float32, *, threads: int | None = None) -> NDArray[Any]:
        """Read and decode the whole tensor.

        Args:
            dtype: float32, float16 or bfloat16. Integers and F64 keep their own dtype.
            threads: The number of threads. By default, one for a small tensor and up to 8.

        Returns:
            A new array of this tensor's shape.

        Raises:
            DataError: The type cannot be decoded, a block holds a value that is not finite, or a
                value is too large for `dtype`.
            FileError: The file is closed, cannot be read, or was changed while it was open.

        Example:
            >>> with q8codec.open_gguf("fixtures/models/tiny-q8.gguf") as model:
            ...     model.tensors["output.weight"].decode("float16").dtype.name
            'float16'
        """
        return values_of(self._stored, dtype, threads)

    def __getitem__(self, rows: _Index | tuple[_Index, ...]) -> NDArray[Any]:
        """Decode only these rows: an index, a slice, a list or an array, or a tuple of them.

        `raw[rows]` gives the same rows still packed, as `matmul` and `blocks` need them.
        """
        return values_at(self._stored, rows)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError(f"tensor {self.name!r} is a single number, and has no length")
        return self.shape[0]

    def __bool__(self) -> bool:
        return True  # so that `if model.tensors.get(name)` holds for empty tensors too

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Tensor) and other._stored is self._stored

    def __hash__(self) -> int:
        return hash(self._stored)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise DataError(f"tensor {self.name!r} must be decoded, so it cannot be viewed")
        return np.asarray(self.decode(), dtype)

    def __repr__(self) -> str:
        return f"Tensor({self.name!r}, shape={self.shape}, type={self.type})"


class _Tensors(Mapping[str, Tensor]):
    """Wraps a tensor when it is asked for, so that opening a model of very many stays quick."""

    def __init__(self, stored: Tensors) -> None:
        self._stored = stored

    def __getitem__(self, name: str) -> Tensor:
        return Tensor(self._stored[name])

    def get(self, name: str, default: Any = None) -> Any:
        stored = self._stored.get(name)  # not self[name], which would search for a similar name
        return default if stored is None else Tensor(stored)

    def values(self) -> ValuesView[Tensor]:
        return _Values(self)

    def __contains__(self, name: object) -> bool:
        return name in self._stored

    def __iter__(self) -> Iterator[str]:
        return iter(self._stored)

    def __len__(self) -> int:
        return len(self._stored)

    def __repr__(self) -> str:
        return f"<{len(self)} tensors: {reprlib.repr(list(self))}>"


class _Values(ValuesView[Tensor]):
    """Lists the tensors without looking each one up."""

    _mapping: _Tensors

    def __iter__(self) -> Iterator[Tensor]:
        return map(Tensor, self._mapping._stored.values())


class Model:
    """An open GGUF model. Close it, or use it in a `with` statement.

    It can be pickled and copied, as its tensors and its metadata can. A copy is closed separately.

    Attributes:
        metadata: The keys and their values. Values remember their GGUF types for `write_gguf`.
        tensors: Each `Tensor` by its name, in the order of the file.

    Example:
        >>> with q8codec.open_gguf("fixtures/models/tiny-q8.gguf") as model:
        ...     model, model.metadata["llama.block_count"]
        (<GGUF model of 19 tensors>, 2)
    """

    __slots__ = ("__weakref__", "_files", "metadata", "tensors")

    def __init__(self, stored: Source) -> None:
        self.metadata: Mapping[str, Any] = stored.metadata
        self.tensors: Mapping[str, Tensor] = _Tensors(stored.tensors)
        self._files: Sequence[Store] = list(stored.inputs)

    def close(self) -> None:
        """Close the model's files. Its metadata, and arrays already taken from it, stay valid."""
        for file in self._files:
            file.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __copy__(self) -> Self:
        return copy.deepcopy(self)  # sharing the files would let one close the other

    def __repr__(self) -> str:
        return f"<GGUF model of {len(self.tensors)} tensors>"


def open_gguf(path: PathLike, *, remote: bool = False) -> Model:
    """Open a GGUF model by reading only its header.

    Args:
        path: A file, any shard of a split model, a folder, or an `hf://` address.
        remote: Do not download a model on Hugging Face. Each read then fetches what it asks for:
            `tensor[rows]` those rows, and `decode` and `raw` the whole tensor.

    Returns:
        The whole model, with the tensors of all its shards.

    Raises:
        DamagedFileError: The file breaks GGUF's rules or is cut short, or a shard is missing.
        FileError: The file cannot be found or read, or is not GGUF.

    Example:
        >>> with q8codec.open_gguf("fixtures/models/tiny-q8.gguf") as model:
        ...     model.tensors["output.weight"]
        Tensor('output.weight', shape=(256, 64), type=Q8_0)
    """
    return Model(open_model(path, Format.GGUF, remote=remote))
