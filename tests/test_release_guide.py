"""Runs the commands of docs/guides/release.md as they stand, on an adapter of a real model."""

import json
import os
import shlex
import subprocess

import pytest
import yaml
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
    (tmp_path / "calibration.txt").write_text(
        PAGE.read_text("utf-8") + (ROOT / "LICENSE").read_text()
    )
    convert, verify, hear, weigh = examples(PAGE, "sh")
    ((step,),) = map(yaml.safe_load, examples(PAGE, "yaml"))
    done = run("".join([convert, verify, step["run"], hear]))
    assert (done.returncode, done.stdout.count("\nOK\n")) == (0, 6), done.stderr
    assert "Paris" in done.stdout
    done = run(weigh)
    assert (done.returncode, done.stdout.endswith("\nOK\n")) == (0, True), done.stderr

    write_adapter(tmp_path / "my-model", seed=2)
    (tmp_path / "my-model-Q4_K_M.gguf").unlink()
    assert run(step["run"]).returncode == 1
    for large in tmp_path.glob("*.gguf"):
        large.unlink()
