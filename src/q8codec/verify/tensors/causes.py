"""The failures of many tensors, said once, with their likely cause and what to do about it."""

import math
import os
import shlex
from typing import NamedTuple

from q8codec.files.gguf.schema import IMATRIX_PREFIX
from q8codec.files.source import Source
from q8codec.phrases import counted, some_of
from q8codec.recipes.stamp import claims_imatrix
from q8codec.verify.report import TensorReport
from q8codec.verify.request import Request

_MANY = 3  # tensors that fail alike
_RIGHT_SOURCE = "give what the file was made from as --source"
_UNRELATED_DB = 1.0  # zeros in place of the values score 0, and other values of their size -3


class Situation(NamedTuple):
    """What advice depends on."""

    model: str
    tensors: int  # in the model
    recorded_imatrix: str | None  # "that the file records as ...", if it records one
    request: Request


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
    again, request = "download or quantize it again", situation.request
    if request.source is None:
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
    if any(tensor.check is not None and tensor.type != "Q8_0" for tensor in failed):
        advice += f" {_about_importances(situation)}"
    command = shlex.join(["q8", "diff", os.fspath(request.source), situation.model])
    return f"{advice} `{command}` measures the difference."


def _about_importances(situation: Situation) -> str:
    request, recorded = situation.request, situation.recorded_imatrix
    if request.unknown_imatrix or (recorded and request.imatrix is None):
        return "Extreme importances can look like damage, which --imatrix FILE rules out."
    matrix = "Another importance matrix" if request.imatrix else "An unrecorded importance matrix"
    return (
        f"{matrix} fails like this too, and so does another program's search, such as GPTQ's:"
        " for those, --unknown-imatrix looks only for gross damage."
    )


def of_values(failed: list[TensorReport], situation: Situation) -> list[str]:
    """For tensors whose values are wrong, the worst first."""
    if not failed:
        return []
    what = "are damaged" if situation.request.source is None else "do not hold the source's values"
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


def of_unproved(count: int, situation: Situation) -> str:
    """For tensors that show no damage, but followed importances that were not given."""
    matrix = f"the importance matrix {situation.recorded_imatrix or 'that such a type needs'}"
    return (
        f"{counted(count, 'tensor')} cannot be proved without {matrix}. Give it as --imatrix FILE,"
        " or give --unknown-imatrix to look only for gross damage."
    )


def of_inexact(names: list[str], situation: Situation) -> str:
    if situation.recorded_imatrix and situation.request.imatrix is None:
        advice = "The model was made with an importance matrix: give that file as --imatrix."
    else:
        advice = (
            "Some builds of llama.cpp, and other programs, give other bytes."
            " Make the file with `q8 quantize`, or leave out --require-exact."
        )
    return (
        f"exactness is required, but is not proved of {counted(len(names), 'tensor')}:"
        f" {some_of(names)}. {advice}"
    )


def recorded_imatrix(model: Source) -> str | None:
    if not claims_imatrix(model):
        return None
    name = model.metadata.get(IMATRIX_PREFIX + "file")
    return (
        f"that the file records as {name!r}" if isinstance(name, str) else "that the file records"
    )
