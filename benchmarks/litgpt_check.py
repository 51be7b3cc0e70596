"""Checks our reading of lit-gpt folders against checkpoints and logits that the real litgpt makes.

    python -m venv /tmp/litgpt && /tmp/litgpt/bin/pip install torch==2.13.0 litgpt==0.5.13
    python -m benchmarks.litgpt_check /tmp/litgpt/bin/python

litgpt needs an older huggingface_hub than transformers does, so it runs in an environment of its own.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import torch

SIZES = {"n_layer": 2, "n_embd": 64, "n_head": 4, "block_size": 64, "vocab_size": 128, "padded_vocab_size": 128}
MODELS = {
    "Llama-2-7b-hf": {"n_query_groups": 2, "intermediate_size": 96},
    "Llama-3.1-8B": {"n_query_groups": 2, "intermediate_size": 96},
    "Mistral-7B-v0.1": {"n_query_groups": 2, "intermediate_size": 96, "sliding_window_size": 8},
    "falcon-7b": {"n_query_groups": 1},
    "falcon-40b": {"n_query_groups": 2},
}


def write(root: Path) -> None:
    """Runs under litgpt's interpreter. litgpt itself turns the old layout into the new one as it loads."""
    from litgpt import GPT, Config
    from litgpt.utils import incremental_save, save_config

    for name, own in MODELS.items():
        for layout in ("qkv", "attn"):
            folder, model = root / f"{name}-{layout}", GPT(Config.from_name(name, **SIZES, **own)).eval()
            folder.mkdir()
            state = {
                key.replace("attn.qkv", f"attn.{layout}"): 0.2 * torch.randn_like(value) + (value.dim() == 1)
                for key, value in model.state_dict().items()
            }
            model.load_state_dict(dict(state))
            save_config(model.config, folder)
            if layout == "qkv":  # litgpt saves in both these ways
                torch.save(state, folder / "lit_model.pth")
            else:
                with incremental_save(folder / "lit_model.pth") as saver:
                    saver.save({key: saver.store_early(value) for key, value in state.items()})
            torch.save(model(torch.arange(40)[None]).detach(), folder / "logits.pt")


def check(python: str) -> None:
    from common.flags import Flags
    from fast_lm.model.build import empty_model
    from fast_lm.model.load import load_weights

    with tempfile.TemporaryDirectory() as root:
        subprocess.run([python, __file__, "--write", root], check=True)
        worst = 0.0
        for folder in sorted(Path(root).iterdir()):
            flags = Flags(model=str(folder), dtype="fp32")
            model = empty_model(flags).eval()
            load_weights(model, flags)
            expected = torch.load(folder / "logits.pt", weights_only=True)
            error = (model(input_ids=torch.arange(40)[None]).logits - expected).abs().max() / expected.abs().max()
            worst = max(worst, error.item())
            print(f"{folder.name:<24} largest error, relative to the largest logit: {error:.1e}")
    sys.exit(worst > 1e-4)


if __name__ == "__main__":
    if len(sys.argv) < 2:
        raise SystemExit(__doc__)
    write(Path(sys.argv[2])) if sys.argv[1] == "--write" else check(sys.argv[1])
