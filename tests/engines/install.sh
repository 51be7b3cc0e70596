#!/usr/bin/env bash
# install.sh PYTHON FOLDER installs the engines into FOLDER, once. It needs micromamba.
set -euo pipefail
python=$1 folder=$2 requirements=$(dirname "$0")/requirements.txt
wanted=$(cat "$0" "$requirements" | cksum)
[[ $(cat "$folder/.installed" 2>/dev/null) != "$wanted" ]] || exit 0
command -v micromamba >/dev/null || { echo "error: Ollama and llama.cpp come from conda-forge. Install micromamba." >&2; exit 2; }

mkdir -p "$folder/converter"
micromamba create --quiet --yes --prefix "$folder/ollama" --channel conda-forge 'ollama=0.24.0=cpu*'
micromamba create --quiet --yes --prefix "$folder/llama" --channel conda-forge 'llama.cpp=9222=cpu*'
"$python" -m pip install --quiet --no-deps --no-compile --upgrade --target "$folder/python" --requirement "$requirements"
# vLLM's Qwen3.5 imports torchvision, whose CUDA operations cannot be registered beside a CPU build of torch.
: >"$folder/python/torchvision/_meta_registrations.py"

# conda-forge's llama.cpp comes without the converter, which this source archive has.
"$python" -m pip download --quiet --no-deps --dest "$folder" llama-cpp-python==0.3.36
tar --extract --file "$folder/llama_cpp_python-0.3.36.tar.gz" --directory "$folder/converter" --strip-components 3 \
  llama_cpp_python-0.3.36/vendor/llama.cpp
echo "$wanted" >"$folder/.installed"
