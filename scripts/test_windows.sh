#!/usr/bin/env bash
# Runs the README's Windows commands under Wine, in a checkout with Windows line ends. They end with
# all the unmarked tests or, given --quick, with those that depend most on the system.
# Needs Debian on x86-64 and micromamba. Installs Wine and a linker with apt if they are missing.
set -euo pipefail
cd "$(dirname "$0")/.."

case "$*" in
  "") ;;
  --quick)
    export PYTEST_XDIST_AUTO_NUM_WORKERS=0 # too few tests to repay starting workers
    export PYTEST_ADDOPTS="-q tests/cli/test_windows.py tests/cli/test_commands.py
      tests/recipes/test_mixes.py::test_every_run_gives_llama_quantizes_file"
    ;;
  *) echo "usage: $0 [--quick]" >&2 && exit 2 ;;
esac

if ! { command -v wine && command -v x86_64-w64-mingw32-ld; } >/dev/null; then
  apt-get update -qq
  apt-get install --yes -qq --no-install-recommends wine wine64 binutils-mingw-w64-x86-64
fi

work=$(mktemp -d)
export WINEPREFIX=$work/wine WINEDEBUG=-all LC_ALL=C.UTF-8
trap 'wineserver --kill || true; rm -rf "$work"' EXIT # it ends the programs of this prefix alone

install_windows() {
  # NumPy needs Microsoft's C library, which comes with Python. Nothing needs .NET or a browser.
  export WINEDLLOVERRIDES="ucrtbase=n,b;mscoree=;mshtml="
  nice wine winecfg -v win10
  # Wheels written in Rust ask for random bytes by a name that Wine 8 lacks. It has the older one.
  echo "EXPORTS ProcessPrng = advapi32.SystemFunction036" >"$work/random.def"
  x86_64-w64-mingw32-ld --shared --entry 0 "$work/random.def" \
    -o "$WINEPREFIX/drive_c/windows/system32/bcryptprimitives.dll"
}

install_python() {
  # Wine 8 cannot run the `platform` module of Python 3.12.
  micromamba create --yes --quiet --prefix "$work/python" --channel conda-forge \
    --platform win-64 python=3.11
  rm -rf "$work/python/lib" # for Linux; Windows would take it for Lib
  export WINEPATH="Z:$work/python;Z:$work/python/Library/bin"
  export PIP_CERT=${PIP_CERT:-/etc/ssl/certs/ca-certificates.crt} PIP_COMPILE=0 PIP_QUIET=1
  unset PYTHONPATH
}

check_out_as_git_for_windows_does() {
  local git=(git --git-dir "$work/git" --work-tree . -c core.autocrlf=true -c core.safecrlf=false)
  git init --quiet --bare "$work/git"
  "${git[@]}" add --all
  "${git[@]}" checkout-index --all --prefix "$work/q8codec/"
}

run_in_cmd() { # a line
  printf '%s\r\n@exit %%errorlevel%%\r\n' "$1" >line.bat
  # Under Wine, Python takes pipes as its standard streams, but not files.
  : | nice wine cmd /c line.bat 2>&1 | cat
}

install_windows
install_python
check_out_as_git_for_windows_does
mapfile -t commands < <(grep -E '^(python -m venv|\.venv\\Scripts\\)' README.md)
[[ ${commands[-1]} == *pytest* ]]
cd "$work/q8codec"
for command in "${commands[@]}" '.venv\Scripts\q8 selftest'; do run_in_cmd "$command"; done
