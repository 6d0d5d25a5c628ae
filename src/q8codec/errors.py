"""Every error that data or a file causes. Each message names the cause and the place."""

from collections.abc import Iterator
from contextlib import contextmanager


class Q8Error(Exception):
    """The base of every error that data or a file causes. Its message names the cause and place.

    Example:
        >>> try:
        ...     q8codec.encode([float("nan")] * 32)
        ... except q8codec.Q8Error as error:
        ...     print(error)
        cannot encode NaN at index 0
    """


class DataError(Q8Error, ValueError):
    """A value, shape, dtype or argument that cannot be used.

    For an unknown name it is also a `KeyError`, and for rows that do not exist an `IndexError`.
    """


class UnknownNameError(DataError, KeyError):
    """A tensor name or metadata key that the model does not have."""

    __str__ = Exception.__str__  # KeyError would quote the message


class RowError(DataError, IndexError):
    """Rows that the tensor does not have."""


class FileError(Q8Error):
    """A file that cannot be found, recognised, read or written."""


class DamagedFileError(FileError):
    """A file of a known format that breaks the format's rules or is cut short."""


class FetchError(FileError):
    """A file on Hugging Face that is out of reach. It must never pass for an absent one."""


class NotCachedError(FetchError):
    """The same, when the work is going on from the cache alone."""


def missing_extra(purpose: str, extra: str) -> Q8Error:
    return Q8Error(f'{purpose} needs the {extra} extra: pip install ".[{extra}]" in a checkout')


def placed(error: Q8Error, place: object) -> Q8Error:
    return type(error)(f"{place}: {error}")


@contextmanager
def naming(place: object) -> Iterator[None]:
    """Put a place before the message of any Q8Error."""
    try:
        yield
    except Q8Error as error:
        raise placed(error, place) from None
