"""Runs llama.cpp's convert_hf_to_gguf.py on many models in one process, as it is slow to start.

    python scripts/reference_convert.py < JOBS.json

Each job is an object with the converter's `arguments`. Unless `tokenizer` is true, the file
gets none: the converter recognises only real tokenizers, and small test models have toy ones.
"""

import json
import subprocess
import sys
from contextlib import nullcontext
from unittest import mock

from llama_cpp import installed

SCRIPT = "newer/convert_hf_to_gguf.py"


def job(folder, dest, dtype="q8_0", *options, tokenizer=False):
    arguments = [str(folder), "--outfile", str(dest), "--outtype", dtype, *options]
    arguments.append("--sentence-transformers-dense-modules")  # or it drops them silently
    return {"arguments": arguments, "tokenizer": tokenizer}


def convert(jobs):
    """In another process, since the converter needs its own version of the gguf package."""
    done = subprocess.run(
        [sys.executable, __file__], input=json.dumps(jobs), capture_output=True, text=True
    )
    if done.returncode:
        raise RuntimeError(f"llama.cpp's converter failed:\n{done.stderr[-3000:]}")


def _main():
    sys.path.insert(0, str(installed(SCRIPT).parent))
    import convert_hf_to_gguf
    from conversion.base import ModelBase, TextModel

    without_tokenizer = mock.patch.object(TextModel, "prepare_metadata", ModelBase.prepare_metadata)
    for job in json.load(sys.stdin):
        sys.argv[1:] = job["arguments"]
        with nullcontext() if job["tokenizer"] else without_tokenizer:
            convert_hf_to_gguf.main()


if __name__ == "__main__":
    _main()
