"""Real weights to work on: SmolLM2-135M-Instruct (Hugging Face, Apache-2.0).

    python scripts/smollm.py OUT.gguf [--dtype f16|bf16|f32] [--repeat N]

writes it as a GGUF file that llama.cpp runs. --repeat stacks its layers, for timing.
"""

import argparse
import json
import re
from pathlib import Path

import gguf
import ml_dtypes
import numpy as np
from huggingface_hub import snapshot_download
from safetensors.numpy import load_file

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


def _describe(writer, source, config, layers):
    writer.add_block_count(layers)
    for add, key in [
        (writer.add_context_length, "max_position_embeddings"),
        (writer.add_embedding_length, "hidden_size"),
        (writer.add_feed_forward_length, "intermediate_size"),
        (writer.add_head_count, "num_attention_heads"),
        (writer.add_head_count_kv, "num_key_value_heads"),
        (writer.add_rope_freq_base, "rope_theta"),
        (writer.add_layer_norm_rms_eps, "rms_norm_eps"),
    ]:
        add(config[key])
    tokenizer = json.loads((source / "tokenizer.json").read_text(encoding="utf-8"))
    vocabulary = tokenizer["model"]["vocab"]
    kinds = [gguf.TokenType.NORMAL] * len(vocabulary)
    for added in tokenizer["added_tokens"]:
        kinds[added["id"]] = gguf.TokenType.CONTROL
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(vocabulary, key=vocabulary.get))
    writer.add_token_types(kinds)
    gguf.SpecialVocab(source, load_merges=True).add_to_gguf(writer, quiet=True)


def write_gguf(path, dtype="f16", repeat=1):
    source = folder()
    config = json.loads((source / "config.json").read_text())
    layers, head = (
        config["num_hidden_layers"],
        config["hidden_size"] // config["num_attention_heads"],
    )
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_file_type(
        gguf.LlamaFileType["ALL_F32" if dtype == "f32" else f"MOSTLY_{dtype.upper()}"]
    )
    _describe(writer, source, config, layers * repeat)

    # llama.cpp rotates neighbouring rows of a head; the checkpoint pairs its two halves.
    paired = np.arange(head).reshape(2, -1).T.ravel()
    renamed = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers)
    for original, values in weights().items():
        if original.endswith(("q_proj.weight", "k_proj.weight")):
            values = values.reshape(-1, head, values.shape[1])[:, paired].reshape(values.shape)
        name = renamed.get_name(original, try_suffixes=[".weight"])
        layer = re.fullmatch(r"blk\.(\d+)(.*)", name)
        for copy in range(repeat if layer else 1):
            stacked = f"blk.{int(layer[1]) + copy * layers}{layer[2]}" if layer else name
            add_tensor(writer, stacked, values, dtype if values.ndim > 1 else "f32")
    finish(writer)
    return path


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("path")
    parser.add_argument("--dtype", choices=DTYPES, default="f16")
    parser.add_argument("--repeat", type=int, default=1)
    write_gguf(**vars(parser.parse_args()))
