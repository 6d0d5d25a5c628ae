"""Real weights to work on: SmolLM2-135M-Instruct (Hugging Face, Apache-2.0).

    python scripts/smollm.py OUT.gguf [--dtype f16|bf16|f32] [--repeat N]

writes it as a GGUF file that llama.cpp runs. --repeat stacks its layers, for timing.
"""

import argparse
import re
import tempfile
from pathlib import Path

import gguf
import ml_dtypes
import numpy as np
from huggingface_hub import snapshot_download
from safetensors.numpy import load_file

import q8codec

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
DTYPES = {"f32": np.float32, "f16": np.float16, "bf16": ml_dtypes.bfloat16}


def folder():
    return Path(snapshot_download(NAME, allow_patterns=["*.json", "*.txt", "model.safetensors"]))


def weights():
    return load_file(folder() / "model.safetensors")


def add_tensor(writer, name, values, dtype):
    stored = np.ascontiguousarray(values, DTYPES[dtype]).view(np.uint8)
    writer.add_tensor(name, stored, raw_dtype=gguf.GGMLQuantizationType[dtype.upper()])


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def stacked(tensors, layers, repeat):
    """Values by name, with those of the layers repeated under the numbers that follow."""
    result = {}
    for name, values in tensors.items():
        layer = re.fullmatch(r"blk\.(\d+)(.*)", name)
        for copy in range(repeat if layer else 1):
            result[f"blk.{int(layer[1]) + copy * layers}{layer[2]}" if layer else name] = values
    return result


def write_gguf(path, dtype="f16", repeat=1):
    with tempfile.TemporaryDirectory() as scratch:
        converted = path if repeat == 1 else Path(scratch, "model.gguf")
        q8codec.convert_model(folder(), converted, dtype=dtype, force=True)
        if repeat > 1:
            with q8codec.open_gguf(converted) as model:
                layers = model.metadata["llama.block_count"]
                metadata = {**model.metadata, "llama.block_count": np.uint32(layers * repeat)}
                q8codec.write_gguf(path, stacked(model.tensors, layers, repeat), metadata)
    return path


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("path")
    parser.add_argument("--dtype", choices=DTYPES, default="f16")
    parser.add_argument("--repeat", type=int, default=1)
    write_gguf(**vars(parser.parse_args()))
