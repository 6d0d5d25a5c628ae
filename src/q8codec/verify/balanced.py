"""A balanced model has other tensors than its source: what verify and diff make of that."""

from dataclasses import replace

from q8codec.errors import DataError
from q8codec.files.gguf.schema import ARCHITECTURE_KEY, BALANCE_KEY, IMATRIX_PREFIX
from q8codec.files.imatrix import open_imatrix
from q8codec.files.source import Source
from q8codec.recipes.balancing import balanced
from q8codec.recipes.importance import Weighing
from q8codec.storage.stores import PathLike
from q8codec.transforms.balancing import EXPONENTS
from q8codec.verify.pairing import Pairing


def _matrix_of(model: Source) -> str:
    name = model.metadata.get(IMATRIX_PREFIX + "file")
    return f"the importance matrix {name!r}" if name else "an importance matrix"


def as_balanced(pairing: Pairing, imatrix: PathLike | None) -> Pairing:
    """With the source balanced as the model says that it was. Any other pairing stays as it is.

    Raises:
        DataError: There can be no verdict.
    """
    source, model = pairing.expected, pairing.actual
    if BALANCE_KEY not in model.metadata or BALANCE_KEY in source.metadata:
        return pairing
    if imatrix is None:
        raise DataError(
            f"the file was balanced by {_matrix_of(model)}, and without that its tensors"
            " cannot be compared with the source's: give it as --imatrix (in Python, imatrix=)"
        )
    exponent = model.metadata[BALANCE_KEY]
    if not isinstance(exponent, float) or exponent not in EXPONENTS:
        raise DataError(f"{model.place}: q8codec never writes this value of {BALANCE_KEY}")
    types = {name: tensor.type for name, tensor in model.tensors.items()}
    weighing = Weighing(open_imatrix(imatrix, source.inputs), source, source.tensors.keys())
    keys = source.metadata if ARCHITECTURE_KEY in source.metadata else model.metadata
    expected = balanced(source, keys, types, weighing, exponent)
    note = (
        f"the file was balanced by {_matrix_of(model)}, so it is compared with the source as the"
        " given matrix balances it; any other matrix makes its tensors fail"
    )
    expected = replace(expected, notes=[*source.notes, note])
    return replace(pairing, expected=expected, weighing=weighing)


def balance_notes(*models: Source) -> list[str]:
    """For two models whose tensors differ."""
    return [
        f"{model.place} is balanced: its rows and columns were scaled on purpose, so the figures"
        " overstate its error. `q8 verify --source --imatrix` checks it against a plain model"
        for model in models
        if model.metadata.get(BALANCE_KEY)
    ]
