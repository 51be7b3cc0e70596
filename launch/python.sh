#!/usr/bin/env bash
# Prints the interpreter to use: $PYTHON as it is, or that of .venv, which is made on first use.
# With the argument `dev`, .venv also gets what tests, lint and benchmarks need.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

if [[ -n ${PYTHON:-} ]]; then
  command -v "$PYTHON" || { echo "error: PYTHON=$PYTHON is not a program. Unset it to use .venv." >&2; exit 2; }
  exit 0
fi

venv=$root/.venv
requirements=$root/requirements${1:+-$1}.txt
stamp=$venv/.installed${1:+-$1}
wanted=$(cat "$root"/requirements*.txt "$root/pyproject.toml" | cksum)
if [[ $(cat "$stamp" 2>/dev/null) != "$wanted" ]]; then
  # Several nodes may share this folder and start at once.
  if command -v flock >/dev/null; then exec 9<"$root/requirements.txt" && flock 9; fi
  if ! python3 -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
    echo "error: python3 must be 3.11 or later. Put a newer one first in PATH." >&2
    exit 2
  fi
  echo "Installing into $venv; the first time, this takes a few minutes." >&2
  [[ -x $venv/bin/pip ]] || python3 -m venv "$venv"
  "$venv/bin/python" -m pip install --quiet --requirement "$requirements" >&2
  "$venv/bin/python" -m pip install --quiet --no-deps --editable "$root" >&2
  echo "$wanted" | tee "$venv/.installed" >"$stamp"
fi
echo "$venv/bin/python"
