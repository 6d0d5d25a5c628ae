#!/usr/bin/env bash
# Runs the golden files and the kernel tests on emulated CPUs: 64-bit Arm, and x86-64 without AVX.
# Needs Debian on x86-64, qemu-user and micromamba. Installs only in $Q8_PEERS (~/.cache/q8-peers).
set -euo pipefail
cd "$(dirname "$0")/.."
work=${Q8_PEERS:-$HOME/.cache/q8-peers}/emulated
packages=(. pytest pytest-xdist hypothesis ml_dtypes)

unpack_debians_arm_python() { # folder
  local state=$1.apt
  mkdir -p "$state"/{lists,archives}/partial "$1.new"
  touch "$state/status"
  local apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o "Dir::State=$state"
    -o "Dir::State::status=$state/status" -o "Dir::Cache=$state" -o "APT::Sandbox::User=$(id -un)")
  "${apt[@]}" update
  "${apt[@]}" install --yes --download-only --no-install-recommends python3 libstdc++6
  for package in "$state"/archives/*.deb; do dpkg-deb --extract "$package" "$1.new"; done
  rm -r "$state"
  mv "$1.new" "$1"
}

emulate() { # folder, Python's prefix, the emulator's command
  # Python takes this script for its own executable, so its subprocesses are emulated too.
  cat >"$1/python" <<END
#!/bin/sh
export PYTHONHOME="$2" PYTHONPATH="$1/site"
exec $3 -0 "$1/python" "$2/bin/python3" "\$@"
END
  chmod +x "$1/python"
}

run_tests() { # an emulated Python
  "$1" -m q8codec selftest | tail -n 1
  # qemu itself can abort when a forked child starts a thread.
  "$1" -m pytest -q -p no:cacheprovider -k "not test_encode_and_decode and not threads_and_forks" \
    tests/formats/test_{block,kernels}.py tests/judging/test_{goldens,check}.py \
    tests/codec/test_threads.py tests/jit/test_machine_code.py tests/cli/test_commands.py
}

arm=$work/arm64
[ -d "$arm" ] || unpack_debians_arm_python "$arm"
emulate "$arm" "$arm/usr" "qemu-aarch64 -cpu cortex-a72 -L '$arm'"
rm -rf "$arm/site"
python3 -m pip install --quiet --target "$arm/site" --only-binary :all: --ignore-installed \
  --python-version "$("$arm/python" -c 'import sys; print("%d.%d" % sys.version_info[:2])')" \
  --platform=manylinux{_2_28,_2_27,2014}_aarch64 "${packages[@]}"
run_tests "$arm/python"

# NumPy on the reference BLAS: an OpenBLAS that the environment ties to this CPU would use AVX.
x86=$work/x86-64
[ -d "$x86" ] || micromamba create --yes --quiet --prefix "$x86" --channel conda-forge \
  python=3.12 pip numpy "libblas=*=*netlib"
"$x86/bin/python3" -m pip install --quiet "${packages[@]}"
emulate "$x86" "$x86" "qemu-x86_64 -cpu Nehalem"
run_tests "$x86/python"
