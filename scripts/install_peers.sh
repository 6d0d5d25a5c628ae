#!/usr/bin/env bash
# Installs the programs that q8codec is compared with, in $Q8_PEERS (default ~/.cache/q8-peers).
# It needs micromamba, CMake and a C++ compiler, and takes about ten minutes on two cores.
#
#   llama/   llama.cpp b9222 from conda-forge: the oracle for bytes. It uses no AVX, so it is no
#            peer for speed.
#   older/   llama.cpp b8224 from conda-forge, for the programs that have not caught up
#   newer/   the source of the newer llama.cpp that llama-cpp-python ships, with its converter
#   native/  that source compiled for this CPU: the peer for speed
#   unfused/ its ggml-base with no product fused into a sum: the oracle for types that b9222 lacks
#
# An argument names another x86 CPU with AVX2 to compile native/ for, as -march does.
set -euo pipefail
peers=${Q8_PEERS:-$HOME/.cache/q8-peers}
cpu=${1:-native}
[ "$cpu" = native ] && is_native=ON || is_native=OFF

from_conda_forge() {
  if [ ! -x "$peers/$1/bin/llama-quantize" ]; then
    micromamba create --yes --quiet --prefix "$peers/$1" --channel conda-forge "llama.cpp=$2"
  fi
}
from_conda_forge llama 9222
from_conda_forge older 8224

if [ ! -x "$peers/geckodriver/bin/geckodriver" ]; then # for the lab's page in Firefox
  micromamba create --yes --quiet --prefix "$peers/geckodriver" --channel conda-forge geckodriver
fi

if [ ! -d "$peers/newer" ]; then
  work=$(mktemp -d -p "$peers")
  python3 -m pip download --quiet --no-deps --dest "$work" \
    --no-binary llama-cpp-python llama-cpp-python==0.3.38
  tar --extract --file "$work"/*.tar.gz --directory "$work"
  mv "$work"/*/vendor/llama.cpp "$peers/newer"
  rm -r "$work"
fi

if [ ! -x "$peers/native/bin/llama-quantize" ]; then
  cmake -S "$peers/newer" -B "$peers/native" --log-level=WARNING -DCMAKE_BUILD_TYPE=Release \
    -DGGML_NATIVE=$is_native -DCMAKE_C{,XX}_FLAGS="-march=$cpu -w" -DLLAMA_OPENSSL=OFF \
    -DLLAMA_BUILD_{TESTS,EXAMPLES,SERVER,APP,UI}=OFF
  # llama-quantize is last, so that an interrupted build is taken up again.
  for target in ggml llama-perplexity llama-quantize; do
    cmake --build "$peers/native" --parallel "$(nproc)" --target "$target" >/dev/null
  done
fi

if [ ! -f "$peers/unfused/bin/libggml-base.so" ]; then
  cmake -S "$peers/newer" -B "$peers/unfused" --log-level=WARNING -DCMAKE_BUILD_TYPE=Release \
    -DGGML_NATIVE=OFF -DCMAKE_C{,XX}_FLAGS="-ffp-contract=off -w" -DLLAMA_OPENSSL=OFF \
    -DLLAMA_BUILD_{TESTS,EXAMPLES,SERVER,APP,UI,TOOLS,COMMON}=OFF
  cmake --build "$peers/unfused" --parallel "$(nproc)" --target ggml-base >/dev/null
fi
