"""BPE's merges: checked, and written as llama.cpp's list of them or as its scores."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain

import msgspec

from q8codec.convert.tokenizer.reading import parsing
from q8codec.errors import DamagedFileError, DataError

BATCH = 8192  # merges that exist as Python strings at one time
LONGEST_PIECE = 512  # SentencePiece's own limit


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
        if not (left and right) or " " in right:
            raise DamagedFileError(
                f"tokenizer.json's merge {merge!r:.80} is not two tokens without spaces"
            )
        if left + right not in ids:
            raise DamagedFileError(
                f"tokenizer.json's merge {merge!r:.80} makes a token that its vocab lacks"
            )
    return merges


def scores_from_merges(merges: Iterable[str], ids: Mapping[str, int]) -> dict[str, float]:
    """The scores that these merges were made from, up to their order.

    SentencePiece joins whichever neighbours make the token of the highest score. transformers
    turns that into one merge for each way to cut each token in two, sorted by score.
    """
    ranks: dict[str, list[int]] = defaultdict(list)
    for rank, merge in enumerate(dict.fromkeys(merges)):
        ranks[merge.replace(" ", "")].append(rank)
    for token in ids:
        if len(token) > LONGEST_PIECE:
            raise DataError(f"{token!r:.40} is longer than the limit of {LONGEST_PIECE} characters")
        cuts = sum(token[:at] in ids and token[at:] in ids for at in range(1, len(token)))
        if cuts > len(ranks.get(token, ())):
            raise DataError(
                f"tokenizer.json lacks a merge that makes {token!r:.80}, and llama.cpp would make "
                "it all the same. Put the model's tokenizer.model in the folder"
            )
    scores, score, end = {}, 0, -1
    for token, own in ranks.items():
        if own[0] > end:  # tokens whose merges are interleaved had the same score
            score -= 1
        scores[token], end = float(score), max(end, own[-1])
    return scores
