"""Runs the commands of docs/guides/release.md as they stand, on an adapter of a real model."""

import json
import os
import re
import shlex
import subprocess

import pytest
from safetensors.numpy import save_file

import llama_cpp
import smollm
from support import Q8, ROOT, examples, normal

pytestmark = [pytest.mark.llama, pytest.mark.download]
PAGE = ROOT / "docs/guides/release.md"


def write_adapter(folder, seed):
    folder.mkdir(exist_ok=True)
    module = "base_model.model.model.layers.3.self_attn.q_proj"
    factors = {"lora_A": normal(2, 576, seed=seed) / 50, "lora_B": normal(576, 2) / 50}
    tensors = {f"{module}.{name}.weight": values for name, values in factors.items()}
    save_file(tensors, folder / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "base_model_name_or_path": smollm.NAME, "r": 2}
    settings |= {"lora_alpha": 2, "target_modules": ["q_proj"], "layers_to_transform": [3]}
    (folder / "adapter_config.json").write_text(json.dumps(settings))


def test_the_guide(tmp_path):
    def run(script):
        path = f"{os.environ['PATH']}:{llama_cpp.installed('llama/bin')}"
        command = ["bash", "-ec", f'q8() {{ {shlex.join(Q8)} "$@"; }}\n{script}']
        options = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True}
        return subprocess.run(command, cwd=tmp_path, env=os.environ | {"PATH": path}, **options)

    write_adapter(tmp_path / "my-model", seed=1)
    text = PAGE.read_text("utf-8") + (ROOT / "LICENSE").read_text()  # two chunks of 512 tokens
    for name in ("calibration.txt", "test.txt"):
        (tmp_path / name).write_text(text)
    weigh, convert, verify, measure, checksums, _upload = examples(PAGE, "sh")
    done = run("".join([weigh, convert, verify, measure, checksums, "sha256sum -c SHA256SUMS"]))
    assert done.returncode == 0, done.stderr[-2000:]
    assert "Paris" in done.stdout
    assert 0 < float(re.search(r"Mean +KLD: +(\S+)", done.stdout)[1]) < 0.1
    assert len((tmp_path / "SHA256SUMS").read_text().splitlines()) == 4

    write_adapter(tmp_path / "my-model", seed=2)
    assert run(verify).returncode == 1
    for large in [*tmp_path.glob("*.gguf"), tmp_path / "plain.logits"]:
        large.unlink()
