"""BPE's merges: checked, and written as llama.cpp's list of them or as its scores."""

from collections.abc import Container, Iterable, Iterator, Mapping
from itertools import chain

import msgspec
import numpy as np

from q8codec.convert.tokenizer.reading import parsing
from q8codec.errors import DamagedFileError, DataError

BATCH = 8192  # merges that exist as Python strings at one time


def read_merges(json: msgspec.Raw, ids: Mapping[str, int]) -> Iterator[str]:
    """Each merge as "left right", in the order in which they apply."""
    return chain.from_iterable(_checked(batch, ids) for batch in _batches(json))


def _batches(json: msgspec.Raw) -> Iterator[list[str]]:
    with parsing("the list of merges in tokenizer.json"):
        items = msgspec.json.decode(json, type=list[msgspec.Raw])
        for start in range(0, len(items), BATCH):
            batch = b"[%b]" % b",".join(items[start : start + BATCH])
            # tokenizers 0.20 changed a merge from one string to a pair.
            merges = msgspec.json.decode(batch, type=list[str | tuple[str, str]])
            yield [merge if type(merge) is str else " ".join(merge) for merge in merges]


def _checked(merges: list[str], ids: Mapping[str, int]) -> list[str]:
    """llama.cpp would lose the text of a merge whose result is not a token."""
    for merge in merges:
        left, _, right = merge.partition(" ")
        if not (left and right) or " " in right or left + right not in ids:
            raise DamagedFileError(
                f"tokenizer.json's merge {merge!r:.80} does not join two tokens into a third"
            )
    return merges


def scores_from_merges(
    merges: Iterable[str], ids: Mapping[str, int], added: Container[str]
) -> np.ndarray:
    """By id, the scores that these merges were made from, up to their order.

    SentencePiece joins whichever neighbours make the token of the highest score. transformers
    turns that into one merge for each way to cut each token in two, sorted by score.
    """
    # As numbers, for half a million strings would take 100 MiB: the token's id, and the cut.
    cuts = np.fromiter(
        (ids[merge.replace(" ", "")] << 32 | merge.index(" ") for merge in merges), np.int64
    )
    _, without_repeats = np.unique(cuts, return_index=True)
    made = cuts[np.sort(without_repeats)] >> 32  # the id that each merge makes
    size = max(ids.values()) + 1
    _require_every_cut(ids, added, np.bincount(made, minlength=size).tolist())

    # Tokens whose merges are interleaved had the same score, so the score falls only where
    # every token so far has had its last merge.
    ranks, last_rank = np.arange(len(made)), np.zeros(size, np.int64)
    np.maximum.at(last_rank, made, ranks)
    falls_after = np.maximum.accumulate(last_rank[made]) == ranks
    scores = np.zeros(size, np.float32)
    scores[made] = -1 - (np.cumsum(falls_after) - falls_after)
    return scores


def _require_every_cut(ids: Mapping[str, int], added: Container[str], merges: list[int]) -> None:
    """`merges` counts, by id, those that make each token."""
    ordinary = {token for token in ids if token not in added}
    for token, id in ids.items():
        if token in added:
            continue
        cuts = [
            at for at in range(1, len(token)) if token[at:] in ordinary and token[:at] in ordinary
        ]
        if len(cuts) > merges[id]:
            raise DataError(
                f"tokenizer.json lacks a merge that makes {token!r:.80}, and llama.cpp would make "
                "it all the same. Put the model's tokenizer.model in the folder"
            )
