"""GGUF files through llama.cpp's own converter and quantiser."""

import shutil
import subprocess
import sys
from pathlib import Path

from common.console import say
from common.errors import UserError

CONVERTER, QUANTIZER = "convert_hf_to_gguf.py", "llama-quantize"
OUT_TYPES = {"fp32": "f32", "bf16": "bf16", "fp16": "f16"}


def find_program(name: str, llama_cpp: str | None) -> Path:
    """Finds one of llama.cpp's programs in its folder, or else on the path."""
    folders = [Path(llama_cpp).expanduser() / inside for inside in ("", "build/bin", "bin")] if llama_cpp else []
    if found := next((folder / name for folder in folders if (folder / name).is_file()), None) or shutil.which(name):
        return Path(found)
    places = f"in {llama_cpp} or on the path" if llama_cpp else "on the path"
    raise UserError(
        f"GGUF needs llama.cpp's {name}, which is not {places}. Clone and "
        "build https://github.com/ggml-org/llama.cpp, and give its folder as --llama_cpp."
    )


def _call(*command: object) -> None:
    done = subprocess.run(list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace")
    if done.returncode:
        raise UserError(f"llama.cpp has failed; a newer one may know this model. It ended with:\n{done.stdout[-1500:]}")


def write_gguf(folder: Path, merged: Path, dtype: str, quantize: str | None, llama_cpp: str | None) -> str:
    """Converts a model folder, and returns the name of the file."""
    name = f"model-{OUT_TYPES[dtype]}.gguf"
    say(f"Converting with {(converter := find_program(CONVERTER, llama_cpp))}")
    _call(
        sys.executable,
        converter,
        merged,
        "--outtype",
        OUT_TYPES[dtype],
        "--outfile",
        (merged if quantize else folder) / name,
    )
    if not quantize:
        return name
    _call(find_program(QUANTIZER, llama_cpp), merged / name, folder / f"model-{quantize}.gguf", quantize)
    say(f"{quantize} rounds the update along with the weights. Score the file itself: see `llm-recipes eval --url`.")
    return f"model-{quantize}.gguf"
