"""The own_model edit: a plain torch module, from a tokenizer alone and without fast_lm."""

import json
import runpy

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from llm_recipes import new
from tests.harness import command, refused, run
from tests.recipes.test_stock import WITHOUT_FAST_LM
from tests.reference import assert_same_run, assert_same_weights, chat_rows
from tests.tiny import make_tokenizer

NORM = "        self.norm = nn.RMSNorm(width, eps=1e-6)\n"
UNTRAINED = """        self.register_buffer("table", torch.randn(3))
        self.frozen = nn.Parameter(torch.randn(4), requires_grad=False)
"""


def test_it_trains_stops_and_resumes_on_two_ranks_and_its_result_loads(pairs, tmp_path):
    path = new.copy_recipe("lit_lora_pretrain", str(tmp_path / "my_model.py"), "own_model")
    path.write_text(path.read_text().replace(NORM, NORM + UNTRAINED))
    make_tokenizer().save_pretrained(tmp_path / "tokenizer")
    flags = {"tokenizer": tmp_path / "tokenizer", "width": 32, "layers": 2, "heads": 2, "max_steps": 4, **pairs}
    flags |= {"learning_rate": 5e-3, "before": WITHOUT_FAST_LM}
    alone = run(path, output_dir=tmp_path / "alone", **flags)
    flags |= {"output_dir": tmp_path / "two", "ranks": 2, "micro_batch_size": 1}
    assert "Stopped and saved after step 2" in run(path, stop_after_steps=2, **flags).output
    two = run(path, "--gradient_checkpointing", **flags)
    assert_same_run(two, alone)
    assert_same_weights(two, alone)

    model = runpy.run_path(str(path))["Transformer"](**json.loads((two.final / "settings.json").read_text()))
    model.load_state_dict(load_file(two.final / "model.safetensors"))
    losses = []
    for ids, labels in chat_rows(pairs["eval_data"]):
        logits = model(torch.tensor(ids), torch.arange(len(ids)), [len(ids)])
        labels = torch.tensor(labels[1:])
        losses.append(F.cross_entropy(logits[:-1], labels, reduction="none")[labels != -100])
    assert torch.cat(losses).mean().item() == pytest.approx(alone.series("eval/loss")[-1], rel=1e-4)

    assert "Trained from nothing" in (two.final / "README.md").read_text()
    assert "only that recipe's code can run" in command("chat", two.folder, expect=2)
    assert "needs a transformers model" in refused(path, rope_scaling="{}", **flags | {"ranks": 1})
