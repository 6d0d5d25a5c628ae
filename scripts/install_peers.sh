#!/usr/bin/env bash
# Installs the programs that q8codec is compared with, in $Q8_PEERS (default ~/.cache/q8-peers).
#
#   install_peers.sh            llama.cpp b9222 from conda-forge, the oracle for bytes (needs micromamba)
#   install_peers.sh --native   also ggml compiled for this CPU, the peer for speed (needs a C++ compiler)
set -euo pipefail
peers=${Q8_PEERS:-$HOME/.cache/q8-peers}

if [ ! -x "$peers/llama/bin/llama-quantize" ]; then
  micromamba create --yes --quiet --prefix "$peers/llama" --channel conda-forge llama.cpp=9222
fi

# conda-forge's build uses no AVX, so timing it would flatter us.
if [ "${1:-}" = --native ] && [ ! -e "$peers/native/ggml/lib/libggml-cpu.so" ]; then
  export CMAKE_ARGS="-DGGML_NATIVE=ON -DCMAKE_C_FLAGS=-march=native"
  python3 -m pip install --quiet --no-deps --no-cache-dir --target "$peers/native" \
    --no-binary ggml-python ggml-python==0.0.45
fi
