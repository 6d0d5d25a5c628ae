"""The verdict on a model's keys, given what they should be."""

from typing import NamedTuple

from q8codec.errors import DataError
from q8codec.files.gguf.metadata import entries_of
from q8codec.recipes.stamp import ORIGINAL_SHAPE_PREFIX
from q8codec.storage.identify import Format
from q8codec.verify.metadata import as_entries, is_cut_at_nul, is_stamp, key_changes
from q8codec.verify.pairing import Pairing, original_shape


class KeyVerdict(NamedTuple):
    failures: list[str]  # whole sentences, each with the way to mend it
    notes: list[str]  # the differences that are harmless
    matching: int | None  # how many keys are as expected; None if none were compared


def judge_keys(pairing: Pairing) -> KeyVerdict:
    """Raises:
    DataError: The source does not say what the keys should be.
    """
    expected, actual = pairing.expected, pairing.actual
    if pairing.tensors_only or not (expected.format == Format.GGUF or expected.is_converted):
        return KeyVerdict([], [], None)
    if pairing.tokenizer_refusal:
        raise DataError(
            f"the tokenizer cannot be compared: {pairing.tokenizer_refusal}."
            " To verify the tensors alone, give --tensors-only (tensors_only=True)"
        )
    old, new = (as_entries(entries_of(model.metadata)) for model in (expected, actual))
    changes, failures, notes = key_changes(old, new), [], []
    for change in changes:
        key, reshaped = change.key, change.key.removeprefix(ORIGINAL_SHAPE_PREFIX)
        records_the_sources_shape = (
            change.change == "added"
            and reshaped != key
            and reshaped in pairing.shared
            and original_shape(actual, reshaped) == expected.tensors[reshaped].shape
        )
        if is_stamp(key) or records_the_sources_shape:
            notes.append(str(change))
        elif change.change == "changed" and is_cut_at_nul(old[key], new[key]):
            notes.append(f"{change}; llama-quantize cuts text at a NUL")
        else:
            failures.append(str(change))
    return KeyVerdict(failures, notes, len(old.keys() - {change.key for change in changes}))
