"""FP8 checkpoints: each weight is a one-byte float times a scale that is stored beside it.

A scale covers a whole tensor, a row, or a tile of 128 by 128 or of the size in the config.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from q8codec.codec.arrays import Array, Shape
from q8codec.errors import DataError
from q8codec.files.safetensors import MINIFLOATS
from q8codec.files.source import Source, Tensors, left_out_notes
from q8codec.files.tensor import Piece, StoredTensor
from q8codec.files.types import F32
from q8codec.formats.floats import FLOAT32
from q8codec.storage.identify import Format
from q8codec.storage.json_files import read_optional_json
from q8codec.transforms import derived

_READABLE = ("F8_E4M3", "F8_E5M2")
_USUAL_TILE = (128, 128)
# In place of "weight": the names of transformers and DeepSeek, vLLM, Mistral and ComfyUI.
# All are multipliers, "inv" too.
_SCALE_NAMES = ("weight_scale_inv", "weight_scale", "qscale_weight", "scale_weight")
# These tell an FP8 kernel how to round activations and the KV cache, which llama.cpp does not.
FOR_ACTIVATIONS = (
    ".input_scale", ".input_scale_ub", "activation_scale", ".qscale_act", ".scale_input",
    ".q_scale", ".k_scale", ".v_scale", ".kv_scale", ".prob_scale", "scaled_fp8", ".comfy_quant",
    "_proj.output_scale", ".prob_output_scale",
    ".input_zero_point", ".q_zero_point", ".k_zero_point", ".v_zero_point",
)  # fmt: skip
UNUSED_SCALES = "scales for FP8 activations, which are not weights"


def _tiles_in(settings: Any, depth: int = 6) -> set[Shape]:
    """The tile sizes anywhere in a config; each tool nests them in its own way."""
    tiles: set[Shape] = set()
    for key, value in settings.items() if depth and isinstance(settings, dict) else ():
        if key not in ("weight_block_size", "block_structure") or value is None:
            tiles |= _tiles_in(value, depth - 1)
        elif isinstance(value, list) and [type(n) is int and n > 0 for n in value] == [True] * 2:
            tiles.add(tuple(value))
        else:
            raise DataError(f"config.json: {key} must be two positive whole numbers")
    return tiles


def _scale_of(weight: StoredTensor, tensors: Mapping[str, StoredTensor]) -> StoredTensor:
    if weight.type not in _READABLE:
        raise DataError(
            f"{weight.place} is {weight.type}, and of the narrow floats q8codec reads only"
            f" {' and '.join(_READABLE)}; start from BF16 weights"
        )
    stem = weight.name.removesuffix("weight")
    # Stacks of experts have no ".weight" in their names.
    endings = ("_scale_inv", "_scale") if stem == weight.name else _SCALE_NAMES
    scales = [tensors[stem + ending] for ending in endings if stem + ending in tensors]
    if len(scales) != 1:
        found = "two scales" if scales else f"no scale, such as {stem + endings[0]!r}"
        raise DataError(f"{weight.place} is {weight.type} and has {found}; start from BF16 weights")
    for ending in ("_zero_point", "_scale_2", "_global_scale"):
        if (other := weight.name + ending) in tensors:
            raise DataError(f"{weight.place} also needs {other!r}; start from BF16 weights")
    if not scales[0].type.form:
        raise DataError(f"{scales[0].place} is {scales[0].type}, but a scale must be a wider float")
    return scales[0]


def _grid(shape: Shape, tile: Shape) -> Shape:
    return tuple(-(-size // side) for size, side in zip(shape, tile, strict=True))


def _tile_of(weight: StoredTensor, scale: StoredTensor, stated: set[Shape]) -> Shape:
    """How many weights share a scale, along each axis."""
    shape, grid = weight.shape, scale.shape
    if scale.size == 1:
        return shape
    tiles = [(1,) * (len(shape) - 2) + tile for tile in stated or [_USUAL_TILE]]
    if len(grid) == 2 * len(shape) and set(grid[1::2]) == {1}:  # ModelOpt's, ready to broadcast
        grid = grid[::2]
    grid += (1,) * (len(shape) - len(grid))
    if len(grid) == len(shape):
        if all(count in (1, size) for count, size in zip(grid, shape, strict=True)):
            return _grid(shape, grid)
        fitting = [tile for tile in tiles if len(shape) > 1 and _grid(shape, tile) == grid]
        if len(fitting) == 1:
            return fitting[0]
    raise DataError(
        f"{scale.place} has shape {scale.shape}, which is not one scale for all, for each row or"
        f" for each {' x '.join(map(str, tiles[0][-2:]))} of the {shape} weights"
    )


@dataclass(slots=True)
class _Scaling:
    """Fills rows of float32. It is kept small, as a model with experts can have 100,000."""

    weight: StoredTensor
    scale: StoredTensor
    tile: Shape

    def _scales_for(self, rows: Array, shape: Shape, tile: Shape) -> Array:
        grid, places = _grid(shape, tile), np.unravel_index(rows, shape[:-1])
        tiles = [place // side for place, side in zip(places, tile, strict=False)]
        wanted = np.ravel_multi_index(tiles, grid[:-1])
        low, high = int(wanted.min()), int(wanted.max()) + 1
        piece = Piece(low * grid[-1], (high - low) * grid[-1])
        scales = np.empty(piece.size, np.float32)
        self.scale.to_floats(self.scale.read(piece), scales, FLOAT32, piece.first)
        return scales.reshape(-1, grid[-1])[wanted - low]

    def __call__(self, rows: Array, first: int) -> None:
        weight, shape, tile = self.weight, self.weight.shape, self.tile
        if len(shape) < 2:  # `derived` takes a vector to be a column
            shape, tile = (weight.size, 1), (math.prod(tile), 1)
        values, codes = rows.view(np.float32), derived.read_rows(weight, first, len(rows))
        if weight.type.format:
            weight.to_floats(codes.reshape(-1), values.reshape(-1), FLOAT32, first * shape[-1])
        else:  # E5M2 is the upper byte of a float16
            values[...] = (codes.astype(np.uint16) << 8).view(np.float16)
        scales = self._scales_for(np.arange(first, first + len(rows)), shape, tile)
        width = tile[-1]
        whole = shape[-1] // width  # tiles in a row, without a narrower last one
        tiled = values[:, : whole * width].reshape(len(rows), whole, width)
        with np.errstate(all="ignore"):  # whoever reads an infinity reports it, with its place
            tiled *= scales[:, :whole, None]
            values[:, whole * width :] *= scales[:, -1:]


def apply_scales(model: Source) -> Source:
    """FP8 weights become F32 as they are read, and their scales are gone. Others stay as they are.

    Raises:
        DataError: A scale is missing or does not fit, or a type is narrower than FP8.
    """
    is_checkpoint = model.format == Format.SAFETENSORS
    narrow = [t for t in model.tensors.values() if is_checkpoint and t.type in MINIFLOATS]
    if not narrow:
        return model
    stated = _tiles_in(read_optional_json(model.folder, "config.json"))
    left_out = {name: UNUSED_SCALES for name in model.tensors if name.endswith(FOR_ACTIVATIONS)}
    tensors = Tensors({name: t for name, t in model.tensors.items() if name not in left_out})
    for weight in narrow:
        if weight.name not in left_out:
            scale = _scale_of(weight, tensors)
            if not weight.size:
                raise DataError(f"{weight.place} is {weight.type} and empty")
            fill = _Scaling(weight, scale, _tile_of(weight, scale, stated))
            tensors[weight.name] = derived.by_rows(weight, weight.shape, F32, fill, scale)
            del tensors[scale.name]
    return model.changed(tensors=tensors, notes=left_out_notes(left_out))
