"""GGUF files through llama.cpp's own converter and quantiser, with a Modelfile for Ollama."""

import json
import shutil
import subprocess
import sys
import uuid
from pathlib import Path

from transformers import PreTrainedTokenizerFast

from common.console import say, warn
from common.data.tokenizer import adds_bos
from common.errors import BadRow, UserError
from common.masking.chat import Chat, Message
from common.masking.template import Template

CONVERTER, QUANTIZER = "convert_hf_to_gguf.py", "llama-quantize"
OUT_TYPES = {"fp32": "f32", "bf16": "bf16", "fp16": "f16"}


def find_program(name: str, llama_cpp: str | None) -> Path:
    """Finds one of llama.cpp's programs in its folder, or else on the path."""
    folders = [Path(llama_cpp).expanduser() / inside for inside in ("", "build/bin", "bin")] if llama_cpp else []
    if found := next((folder / name for folder in folders if (folder / name).is_file()), None) or shutil.which(name):
        return Path(found)
    raise UserError(
        f"GGUF needs llama.cpp's {name}, which is not {f'in {llama_cpp} or ' * bool(llama_cpp)}on the path. Clone and "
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


def modelfile(name: str, tokenizer: PreTrainedTokenizerFast, stops: list[int], opening: Chat | None) -> str:
    """Returns Ollama's description of a model. `opening` is how its chats begin; None for a model of plain text."""
    lines = [f"FROM ./{name}"]
    for stop in (tokenizer.decode([token]) for token in stops):
        quotes = '"""' if '"' in stop or "\n" in stop else '"'  # a Modelfile has no escapes
        lines.append(f"PARAMETER stop {quotes}{stop}{quotes}")
    try:
        lines += [f'TEMPLATE """{_go_template(tokenizer, opening)}"""'] if opening else []
    except (BadRow, ValueError):
        warn("the chat template has no simple form in Ollama's language. Add a TEMPLATE to the Modelfile.")
    return "\n".join(lines) + "\n"


def _go_template(tokenizer: PreTrainedTokenizerFast, opening: Chat) -> str:
    """Returns the chat template in Go's language, for text without tools, from what it puts around messages."""
    template, mark = Template(tokenizer), f"probe{uuid.uuid4().hex}"

    def around(first: list[Message], *roles: str) -> list[str]:
        text = template.render(opening.with_messages(first + [Message(role, mark) for role in roles]), prompt=True)
        text = text.removeprefix(tokenizer.bos_token) if adds_bos(tokenizer) else text  # Ollama adds it
        return ["{{ " + json.dumps(part, ensure_ascii=False) + " }}" for part in text.split(mark)]

    start, asked, answered, last = around(opening.messages, "user", "assistant", "user")
    if asked != last:
        raise ValueError("an earlier answer begins otherwise than a new one")
    before, after, _ = around([], "system", "user")
    return (
        f"{{{{ if .System }}}}{before}{{{{ .System }}}}{after}{{{{ else }}}}{start}{{{{ end }}}}"
        "{{ range .Messages }}"
        f'{{{{ if eq .Role "user" }}}}{{{{ .Content }}}}{asked}'
        f'{{{{ else if eq .Role "assistant" }}}}{{{{ .Content }}}}{answered}{{{{ end }}}}{{{{ end }}}}'
    )
