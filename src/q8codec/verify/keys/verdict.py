"""The verdict on a model's keys, given what they should be."""

from typing import NamedTuple, NoReturn

from q8codec.errors import DataError
from q8codec.files.gguf.schema import ARCHITECTURE_KEY, FILE_TYPE_KEY
from q8codec.llama_cpp.loaded import Loaded
from q8codec.phrases import some_of
from q8codec.recipes.stamp import ORIGINAL_SHAPE_PREFIX
from q8codec.storage.identify import Format
from q8codec.verify.keys.differences import KeyChange, key_changes, keys_of
from q8codec.verify.keys.mending import cure
from q8codec.verify.keys.rules import sort_changes
from q8codec.verify.pairing import Pairing, original_shape

_STAMPS = (FILE_TYPE_KEY, "general.quantization_version", "quantize.", "split.")  # of any quantizer
_LISTED = 12


class KeyVerdict(NamedTuple):
    failures: list[str]  # whole sentences, each with what to do
    notes: list[str]  # of the differences that are harmless
    matching: int | None  # how many of the source's keys hold; None if none were compared


def _refuse(reason: str) -> NoReturn:
    raise DataError(
        f"{reason}. To verify the tensors alone, give --tensors-only (tensors_only=True)"
    )


def _require_only_tensors(pairing: Pairing) -> None:
    """Bare weights can vouch for a container of tensors, but not for a model that is to run."""
    keys = pairing.actual.metadata
    if any(key.startswith(("tokenizer.", f"{keys.get(ARCHITECTURE_KEY)}.")) for key in keys):
        _refuse(
            f"{pairing.expected.place} holds only weights, so the model's hyperparameters and"
            " tokenizer cannot be compared with it"
        )


def _records_a_true_shape(change: KeyChange, pairing: Pairing) -> bool:
    """ComfyUI's converter adds such a key for each tensor that it reshapes."""
    name = change.key.removeprefix(ORIGINAL_SHAPE_PREFIX)
    if change.change != "added" or name == change.key or name not in pairing.expected.tensors:
        return False
    shape = pairing.expected.tensors[name].shape
    return name in pairing.actual.tensors and original_shape(pairing.actual, name) == shape


def judge_keys(pairing: Pairing) -> KeyVerdict:
    """Fail each difference that no rule shows to be harmless.

    Raises:
        DataError: The source does not say what the keys should be.
    """
    source, model = pairing.expected, pairing.actual
    if pairing.tensors_only:
        return KeyVerdict([], [], None)
    if pairing.tokenizer_refusal:
        _refuse(f"the source's tokenizer cannot be compared: {pairing.tokenizer_refusal}")
    if source.format != Format.GGUF and not source.is_converted:
        _require_only_tensors(pairing)
        return KeyVerdict([], [], None)
    expected, actual = keys_of(source), keys_of(model)
    loaded = Loaded(expected.stored, source.tensors), Loaded(actual.stored, model.tensors)
    changes = key_changes(expected.stored, actual.stored)
    shapes = [change for change in changes if _records_a_true_shape(change, pairing)]
    others = [change for change in changes if not _records_a_true_shape(change, pairing)]
    differences, harmless = sort_changes(others, *loaded)
    failures = [
        f"{', and '.join(map(str, wrong))}, so {effect}. {cure(wrong, expected, model.place)}"
        for wrong, effect in differences
    ]
    told = [change.key for change in [*harmless, *shapes] if not change.key.startswith(_STAMPS)]
    notes = [f"these keys differ harmlessly: {some_of(told, _LISTED, str)}"] if told else []
    return KeyVerdict(failures, notes, len(expected.keys() - {change.key for change in changes}))
