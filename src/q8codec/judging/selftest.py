"""Runs the kernels and the readable codec over llama.cpp's golden files, on this CPU."""

import hashlib
import json
from collections.abc import Iterator
from importlib import resources
from typing import NamedTuple

import numpy as np

from q8codec.codec.array_types import Packed
from q8codec.codec.arrays import Array, output_form, storage_dtype
from q8codec.codec.decoding import decode
from q8codec.codec.encoding import encode
from q8codec.codec.runs import widened
from q8codec.errors import DataError, FileError
from q8codec.formats.q8_0 import readable
from q8codec.formats.registry import encoders_of, format_named
from q8codec.judging.checking import check


class GoldenResult(NamedTuple):
    name: str
    values: int
    passed: dict[str, bool]  # by the name of the check


def _outcome(packed: Packed, name: str) -> bytes:
    try:
        return decode(packed, type=name).tobytes()
    except DataError:
        return b"refused"


class Goldens:
    def __init__(self) -> None:
        self.manifest = json.loads(self._bytes("manifest.json"))

    def _bytes(self, name: str) -> bytes:
        try:
            return (resources.files("q8codec_fixtures") / name).read_bytes()
        except (ImportError, OSError):
            raise FileError(f"the golden file {name} is missing: reinstall q8codec") from None

    def read(self, name: str) -> bytes:
        data = self._bytes(name)
        if hashlib.sha256(data).hexdigest() != self.manifest["sha256"][name]:
            raise FileError(f"the golden file {name} has been changed: reinstall q8codec")
        return data

    def run(self) -> Iterator[GoldenResult]:
        yield from self._q8_0_cases()
        yield from map(self.type_case, self.manifest["types"])

    def type_case(self, name: str) -> GoldenResult:
        """Stored blocks, a digest of many random ones, and the encoders if the type has them."""
        format, count = format_named(name), self.manifest["random_blocks"]
        packed, decoded = self.read(f"{name}.blocks"), self.read(f"{name}.decoded")
        noise = hashlib.shake_128(name.encode()).digest(count * format.block_bytes)
        digest = hashlib.sha256()
        for block in np.frombuffer(noise, np.uint8).reshape(count, -1):
            digest.update(_outcome(block, name))
        passed = {
            "decode": _outcome(packed, name) == decoded,
            "random bytes": digest.hexdigest() == self.manifest["types"][name],
        }
        values = len(decoded) // 4 + count * format.block_values
        if name in self.manifest["encoders"]:
            x, importance = self.encoder_input(name)
            for encoder in encoders_of(name):
                found = encode(x, type=name, importance=importance if encoder.weights else None)
                label = "with importances" if encoder.weights else "encode"
                passed[label] = found.tobytes() == self.encoded(name, bool(encoder.weights))
                values += x.size
        return GoldenResult(name, values, passed)

    def encoded(self, name: str, weighted: bool) -> bytes:
        """What llama.cpp makes of `encoder_input`, with the importances or without."""
        return self.read(f"{name}.weighted" if weighted else f"{name}.encoded")

    def encoder_input(self, name: str) -> tuple[Array, Array]:
        """The rows on which a type's encoders are tried, and the importances of their columns."""
        importance = np.frombuffer(self.read("encoders.importance"), "<f4")
        x = np.frombuffer(self.read("encoders.input"), "<f4")
        return x.reshape(-1, importance.size)[: self.manifest["fewer_rows"].get(name)], importance

    def _q8_0_cases(self) -> Iterator[GoldenResult]:
        for name, dtype in self.manifest["input_dtypes"].items():
            packed, decoded = self.read(f"{name}.q8"), self.read(f"{name}.decoded")
            passed = {
                "decode": decode(packed).tobytes() == decoded,
                "readable decode": readable.decode(packed).tobytes() == decoded,
            }
            if dtype:
                form = output_form(dtype)
                x = np.frombuffer(self.read(f"{name}.input"), storage_dtype(form))
                report = check(x, packed)
                passed["encode"] = encode(x).tobytes() == packed
                passed["readable encode"] = readable.encode(widened(x, form)) == packed
                passed["check"] = report.ok and report.exact
            yield GoldenResult(name, len(decoded) // 4, passed)
