"""The failures of many tensors, said once, with their likely cause and what to do about it."""

import math
import shlex
from typing import NamedTuple

from q8codec.phrases import counted, some_of
from q8codec.verify.report import TensorReport

_MANY = 3  # tensors that fail alike
_RIGHT_SOURCE = "give what the file was made from as --source"
_UNRELATED_DB = 1.0  # zeros in place of the values score 0, and other values of their size -3


class Situation(NamedTuple):
    """What advice depends on."""

    model: str
    source: str | None
    tensors: int  # in the model
    lacks_imatrix: bool  # the model says that it followed one, and none was given


def sentence(tensor: TensorReport) -> str:
    return f"tensor {tensor.name!r}: {tensor.detail}"


def _snr(tensor: TensorReport) -> float:
    return tensor.error.snr_db if tensor.error else math.inf


def once(sentences: list[str], what: str) -> list[str]:
    """Each of a few sentences, or the first of many. `what` is true of all their tensors."""
    if len(sentences) < _MANY:
        return list(sentences)
    return [f"{len(sentences):,} tensors {what}. For example, {sentences[0]}"]


def _likely_cause(failed: list[TensorReport], situation: Situation) -> str:
    again = "download or quantize it again"
    if situation.source is None:
        return f"The file is damaged: {again}."
    measured = [tensor.error.snr_db for tensor in failed if tensor.error]
    is_unrelated = 2 * sum(snr < _UNRELATED_DB for snr in measured) > len(measured)
    if is_unrelated and 2 * len(failed) > situation.tensors:
        return f"The values are unrelated to the source's, so it is another model: {_RIGHT_SOURCE}."
    if is_unrelated:
        return f"The values are unrelated to the source's, so they are lost or misplaced: {again}."
    causes = [
        f"was made from other weights, such as the base of a fine-tune ({_RIGHT_SOURCE})",
        f"is damaged ({again})",
    ]
    likely, other = causes if len(failed) >= _MANY else causes[::-1]
    advice = f"Most likely the file {likely}, or else it {other}."
    if situation.lacks_imatrix:
        advice += " Extreme importances can look like damage, which --imatrix FILE rules out."
    if measured:
        advice += " Files from GPTQ, AutoRound or QAT fail too, since those adjust the weights."
    command = shlex.join(["q8", "diff", situation.source, situation.model])
    return f"{advice} `{command}` measures the difference."


def of_values(failed: list[TensorReport], situation: Situation) -> list[str]:
    """For tensors whose values are wrong, the worst first."""
    if not failed:
        return []
    what = "are damaged" if situation.source is None else "do not hold the source's values"
    *others, last = once([sentence(tensor) for tensor in sorted(failed, key=_snr)], what)
    return [*others, f"{last}. {_likely_cause(failed, situation)}"]


def of_pairing(reshaped: list[str], added: list[str], missing: list[str]) -> list[str]:
    """For tensors with no counterpart: sentences on those of other shapes, and the rest by name."""
    lines = once(reshaped, "have other shapes than the source's")
    for names, side in [(added, "model"), (missing, "source")]:
        if names:
            lines.append(f"{counted(len(names), 'tensor')} only in the {side}: {some_of(names, 2)}")
    if len(reshaped) + len(added) + len(missing) >= _MANY:
        lines[-1] += f". The source is probably another model: {_RIGHT_SOURCE}."
    elif lines:
        lines[-1] += f". Convert the source again, or {_RIGHT_SOURCE}."
    return lines


def of_inexact(names: list[str], situation: Situation) -> str:
    if situation.lacks_imatrix:
        advice = "The model was made with an importance matrix: give that file as --imatrix."
    else:
        advice = (
            "Other importances, the refined method and some builds of llama.cpp give other bytes."
            " Make the file with `q8 quantize`, or leave out --require-exact."
        )
    return (
        f"exactness is required, but is not proved of {counted(len(names), 'tensor')}:"
        f" {some_of(names)}. {advice}"
    )
