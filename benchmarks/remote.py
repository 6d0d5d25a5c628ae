"""`--remote` beside a download, on a mock Hub with 50 ms of latency and a limit of 100 MB/s.

PYTHONPATH=scripts:tests/helpers python benchmarks/remote.py [FOLDER]

The model is SmolLM2-1.7B-Instruct, or the Hugging Face model in FOLDER. It needs about three times
the model's size on disk.
"""

import filecmp
import os
import shutil
import sys
from pathlib import Path
from unittest.mock import patch

from huggingface_hub import snapshot_download

import q8codec
from harness import Q8, duration, heading, process, row, scratch
from mock_hub import files_in, mock_hub

MODEL, WANTED = "HuggingFaceTB/SmolLM2-1.7B-Instruct", ["*.json", "*.md", "model*.safetensors"]
DOWNLOAD = "import huggingface_hub as h; h.snapshot_download('a/m', allow_patterns='*.safetensors')"


def measure(*command):
    """Seconds, peak MiB and bytes transferred, starting from an empty cache."""
    hub.sent.clear()
    with patch.dict(os.environ, hub.environment(root / "home"), clear=True):
        seconds, memory = process(*command)
    shutil.rmtree(root / "home")
    return seconds, memory, sum(hub.sent.values())


def report(work, seconds, memory, sent):
    ratios = f"{seconds / download:.2f}", f"{sent / weights:.3f}"
    row(work, duration(seconds), *ratios, f"{memory:.0f}")


folder = Path(sys.argv[1] if sys.argv[1:] else snapshot_download(MODEL, allow_patterns=WANTED))
weights = sum(path.stat().st_size for path in folder.glob("*.safetensors"))
with scratch() as root:
    # The model's name goes into the file, so the folder gets the repository's.
    (root / "m").symlink_to(folder.absolute())
    (local,) = q8codec.convert_model(root / "m", root / "local.gguf").outputs
    repositories = {"m": files_in(folder), "gguf": {"m.gguf": local}}
    with mock_hub(repositories, latency=0.05, bytes_a_second=100e6) as hub:
        convert = Q8, "convert", "hf://a/m", root / "{FTYPE}.gguf", "--remote", "--force"
        one = measure(*convert)
        assert filecmp.cmp(root / "Q8_0.gguf", local, shallow=False)
        downloading = measure(sys.executable, "-c", DOWNLOAD)
        download = downloading[0]
        heading("Work", "Time", "Over the download's", "Bytes over the weights'", "Peak MiB")
        report("snapshot_download of the weights", *downloading)
        report("convert --remote to Q8_0", *one)
        report(
            "the same to Q8_0, Q6_K and Q4_K_M", *measure(*convert, "--dtype", "q8_0,q6_k,q4_k_m")
        )
        outputs = sorted(root.glob("Q*.gguf"))
        verify = Q8, "verify", *outputs, "--source", "hf://a/m", "--remote", "--require-exact"
        report("verify --remote of those three", *measure(*verify))

        with q8codec.open_gguf(local) as model:
            header = min(tensor.offset for tensor in model.tensors.values())
        seconds, _, sent = measure(Q8, "inspect", "hf://a/gguf")
        heading("Work", "Time", "Bytes", "The header's bytes")
        row("inspect", duration(seconds), f"{sent:,}", f"{header:,}")
