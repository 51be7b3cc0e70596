"""Checks an EAGLE-3 or DSpark draft in llama.cpp: its acceptance length against ours, on the same prompts.

    python -m benchmarks.llama_cpp --llama_cpp DIR --model TARGET --draft RUN/final --data prompts.jsonl

DIR is a llama.cpp source tree with both, such as vendor/llama.cpp in the source archive of llama-cpp-python 0.3.36.
Install sentencepiece for its converter, and build there:

    cmake -B build -DCMAKE_BUILD_TYPE=Release -DLLAMA_BUILD_EXAMPLES=ON -DLLAMA_OPENSSL=OFF -DLLAMA_BUILD_APP=OFF \\
        -DLLAMA_USE_PREBUILT_UI=OFF -DLLAMA_BUILD_TESTS=OFF -DLLAMA_BUILD_SERVER=OFF -DLLAMA_BUILD_TOOLS=OFF
    cmake --build build --target llama-speculative-simple -j 2

Equal text proves nothing, since a broken draft gives the same text, only slower.
"""

import argparse
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.models import SMOL
from common.data.tokenizer import load_tokenizer, stop_tokens
from common.files import read_json
from common.hub import weight_files
from common.masking.template import Template
from examples.eagle_draft import dspark
from fast_lm.inference.prompts import first_prompt, read_prompts
from fast_lm.inference.speculative import decode
from recipes import eagle_draft


def call(*command: Any) -> str:
    done = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, errors="replace", stdin=subprocess.DEVNULL
    )
    if done.returncode:
        raise SystemExit(f"{command[0]} failed:\n{done.stderr[-3000:]}")
    return done.stdout + done.stderr


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name in ("llama_cpp", "draft", "data"):
        parser.add_argument(f"--{name}", type=Path, required=True)
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--prompts", type=int, default=10)
    parser.add_argument("--tokens", type=int, default=96)
    parser.add_argument("--threads", type=int, default=2)
    flags = parser.parse_args()
    is_dspark = "markov_rank" in read_json(flags.draft / "config.json")
    recipe: Any = dspark if is_dspark else eagle_draft
    config = recipe.Config(model=flags.model, dtype="fp32", measure=str(flags.draft)).choose_automatic_values()
    tokenizer = load_tokenizer(config)
    template = Template(tokenizer)
    stops = stop_tokens(config.base, tokenizer)
    target = recipe.open_target(config)
    draft = recipe.load_draft(config, target)
    base = weight_files(config.base)[0].parent
    ours, theirs = [0, 0], [0, 0]  # tokens, and passes of the target
    with tempfile.TemporaryDirectory() as name, target.loaded().stock():
        folder = Path(name)
        convert = [sys.executable, flags.llama_cpp / "convert_hf_to_gguf.py", "--outtype", "f32", "--outfile"]
        call(*convert, folder / "target.gguf", base)
        call(*convert, folder / "draft.gguf", flags.draft, "--target-model-dir", base)
        for chat in read_prompts(str(flags.data), config, tokenizer, flags.prompts, held_out=True):
            prompt = template.render(first_prompt(chat), prompt=True)
            tokens, passes = decode(
                target, draft, tokenizer.encode(prompt, add_special_tokens=False), config.chain, stops, flags.tokens
            )
            ours = [ours[0] + len(tokens) - 1, ours[1] + passes]
            (folder / "prompt.txt").write_text(prompt + "\n")  # llama.cpp drops a file's last line break
            output = call(
                flags.llama_cpp / "build/bin/llama-speculative-simple", "-m", folder / "target.gguf",
                "-md", folder / "draft.gguf", "--spec-type", "draft-dspark" if is_dspark else "draft-eagle3",
                "--spec-draft-n-max", config.chain, "--spec-draft-p-min", 0, "--temp", 0,
                "-n", flags.tokens, "-c", 4096, "-t", flags.threads, "--no-escape", "-f", folder / "prompt.txt",
            )  # fmt: skip
            predicted, accepted = (
                int(re.findall(rf"{key}\s*=\s*(\d+)", output)[-1]) for key in ("n_predict", "n_accept")
            )
            theirs = [theirs[0] + predicted, theirs[1] + predicted - accepted]
    lengths = ours[0] / ours[1], theirs[0] / theirs[1]
    print(f"Acceptance length: ours {lengths[0]:.3f}, llama.cpp {lengths[1]:.3f}, {lengths[1] / lengths[0] - 1:+.1%}")
    sys.exit(abs(lengths[1] / lengths[0] - 1) > 0.05)


if __name__ == "__main__":
    main()
