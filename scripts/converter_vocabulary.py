"""Saves the tokenizer keys that llama.cpp's converter writes, for tests to compare with.

    python scripts/converter_vocabulary.py OUT_FOLDER CLASS=FOLDER...

CLASS is an architecture of transformers, such as LlamaForCausalLM. Each result is a JSON file
named as its folder. This is a program of its own because the converter brings its own `gguf`.
"""

import json
import sys
from pathlib import Path

from llama_cpp import installed


def main(out, *jobs):
    sys.path[:0] = [str(installed("newer")), str(installed("newer/gguf-py"))]
    import gguf
    from conversion import get_model_class

    for job in jobs:
        architecture, folder = job.split("=", 1)
        kind = get_model_class(architecture)
        converter = kind.__new__(kind)  # its constructor wants weights
        converter.dir_model = Path(folder)
        converter.hparams = json.loads(Path(folder, "config.json").read_bytes())
        converter.is_mistral_format, converter.origin_hf_arch = False, architecture
        converter.gguf_writer = gguf.GGUFWriter(None, "llama")
        converter.set_vocab()
        keys = {
            key: entry.value
            for key, entry in converter.gguf_writer.kv_data[0].items()
            if key.startswith("tokenizer.")
        }
        Path(out, f"{Path(folder).name}.json").write_text(json.dumps(keys, default=bytes.decode))


if __name__ == "__main__":
    main(*sys.argv[1:])
