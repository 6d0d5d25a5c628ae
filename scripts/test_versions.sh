#!/usr/bin/env bash
# Runs the tests on the oldest and on the newest Python and libraries that q8codec claims.
# Needs micromamba, for the Pythons.
set -euo pipefail
cd "$(dirname "$0")/.."
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

prepare() { # Python's version, then what to install
  python=$work/$1/bin/python
  micromamba create --yes --quiet --prefix "$work/$1" --channel conda-forge "python=$1" pip
  "$python" -m pip install --quiet "${@:2}"
  "$python" -m pip list | grep -E '^(numpy|llvmlite|zarr) '
}

# The lower bounds of pyproject.toml. Zarr needs NumPy 2, so its tests run only on the newest.
mapfile -t oldest < <(python3 -c '
import tomllib
project = tomllib.load(open("pyproject.toml", "rb"))["project"]
for need in project["dependencies"] + sum(map(project["optional-dependencies"].get, ["lab", "hub"]), []):
    print(need.replace(">=", "=="))')
prepare 3.11 . "${oldest[@]}" dask gguf hypothesis ml_dtypes onnx pytest pytest-xdist \
  safetensors "tokenizers<1"
"$python" -m pytest -q -n logical --ignore tests/zarr_codec --ignore tests/test_docs.py \
  --ignore tests/test_surface.py

prepare 3.15 ".[test]"
"$python" -m pytest -q -n logical
