#!/usr/bin/env bash
# Runs the golden files and the kernel tests on emulated CPUs: 64-bit Arm, and x86-64 without AVX.
# Needs Debian with qemu-user. Installs nothing outside $Q8_PEERS (default ~/.cache/q8-peers).
set -euo pipefail
cd "$(dirname "$0")/.."
work=${Q8_PEERS:-$HOME/.cache/q8-peers}/emulated

unpack_debian_python() { # Debian's name of the architecture, folder
  local state=$2.apt
  mkdir -p "$state"/{lists,archives}/partial "$2.new"
  touch "$state/status"
  local apt=(apt-get -qq -o "APT::Architecture=$1" -o "APT::Architectures=$1" -o "Dir::State=$state"
    -o "Dir::State::status=$state/status" -o "Dir::Cache=$state" -o "APT::Sandbox::User=$(id -un)")
  "${apt[@]}" update
  "${apt[@]}" install --yes --download-only --no-install-recommends python3 libstdc++6
  for package in "$state"/archives/*.deb; do dpkg-deb --extract "$package" "$2.new"; done
  # Absolute links would lead out of the folder, to this machine's own libraries.
  find "$2.new" -type l -lname '/*' | while read -r link; do
    ln -sfn "$2$(readlink "$link")" "$link"
  done
  rm -r "$state"
  mv "$2.new" "$2"
}

run_on() { # Debian's name of the architecture, everyone else's, CPU model
  local root=$work/$1
  [ -d "$root" ] || unpack_debian_python "$1" "$root"
  # Python takes this script for its own executable, so its subprocesses are emulated too.
  cat >"$root/python" <<END
#!/bin/sh
export PYTHONHOME="$root/usr" PYTHONPATH="$root/site"
exec qemu-$2 -cpu $3 -L "$root" -E LD_LIBRARY_PATH="$root/lib/$2-linux-gnu:$root/usr/lib/$2-linux-gnu" \\
  -0 "$root/python" "$root/usr/bin/python3" "\$@"
END
  chmod +x "$root/python"
  rm -rf "$root/site"
  python3 -m pip install --quiet --target "$root/site" --only-binary :all: --ignore-installed \
    --python-version "$("$root/python" -c 'import sys; print("%d.%d" % sys.version_info[:2])')" \
    --platform "manylinux_2_28_$2" --platform "manylinux_2_27_$2" --platform "manylinux2014_$2" \
    . pytest hypothesis ml_dtypes
  "$root/python" -m q8codec selftest | tail -n 1
  "$root/python" -m pytest -q -p no:cacheprovider \
    tests/codec/test_{block,goldens,kernels,check,threads,machine_code}.py tests/cli/test_commands.py \
    -k "not test_encode_and_decode"
}

run_on arm64 aarch64 cortex-a72
run_on amd64 x86_64 Nehalem
