#!/usr/bin/env bash
# Runs a command with both our kernels and the peer held to AVX2, on a CPU that has AVX-512.
#
#   benchmarks/as_avx2.sh python benchmarks/encoders.py
#
# The first run builds llama.cpp for a Zen 3. Run scripts/install_peers.sh before it.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
peers=${Q8_PEERS:-$HOME/.cache/q8-peers}

mkdir -p "$peers/avx2"
ln -sf -t "$peers/avx2" "$peers"/{llama,older,geckodriver,newer,unfused}
export Q8_PEERS=$peers/avx2
"$here/../scripts/install_peers.sh" znver3
PYTHONPATH=$here/avx2:${PYTHONPATH:-} exec "$@"
