"""Edits that users make to their copy of a recipe."""

import subprocess
import sys

import pytest
import torch

from llm_recipes import new
from tests import reference
from tests.harness import ROOT, command, refused, run
from tests.reference import chat_rows, mean_loss, stock_model, with_adapter


@pytest.fixture
def edited(model_of, pairs, tmp_path):
    def edited(old, new, launch=run, **flags):
        source = (ROOT / "recipes" / "qlora_moe.py").read_text()
        assert source.count(old) == 1
        (tmp_path / "mine.py").write_text(source.replace(old, new))
        flags |= {"model": model_of("mixtral"), "output_dir": tmp_path / "run", "max_steps": 4, "learning_rate": 0.01}
        return launch(tmp_path / "mine.py", **pairs, **flags)

    return edited


def test_adapters_of_two_ranks_all_train_export_and_merge(edited, model_of, pairs):
    call = "    add_adapters(lm, config, adapters)\n"
    more = '    add_adapters(lm, config, LoraConfig(r=2, lora_alpha=6, target_modules=["experts"]))\n'
    result = edited(call, call + more, lora_experts=False, lora_r=4)
    moved = {key for key, tensor in reference.final_tensors(result).items() if "lora_B" in key and tensor.any()}
    assert sum("experts" in key for key in moved) == 4 and sum("self_attn" in key for key in moved) == 8
    held_out = chat_rows(pairs["eval_data"])
    loss = mean_loss(with_adapter(stock_model(model_of("mixtral"), bits=4), result.final), held_out)
    assert loss.item() == pytest.approx(result.series("eval/loss")[-1], rel=1e-4)
    command("merge", result.folder, "--dtype", "fp32")
    expected = mean_loss(with_adapter(stock_model(model_of("mixtral")), result.final), held_out)
    torch.testing.assert_close(mean_loss(stock_model(result.folder / "merged"), held_out), expected)


def test_checkpoints_with_an_attachment_are_pruned_and_own_warnings_show(edited):
    own = 'run.save(step, {"mine.txt": "x"}); __import__("warnings").warn("a word of my own")'
    result = edited("run.save(step)", own, save_steps=1, keep_checkpoints=1)
    assert [path.parent.name for path in result.folder.glob("checkpoint-*/mine.txt")] == ["checkpoint-4"]
    assert "a word of my own" in result.output


def test_a_loop_that_does_not_end_its_steps_is_told_so(edited):
    assert "must call run.end_step" in edited("run.end_step(batches, step_loss,", "(", launch=refused)


def test_options_of_the_lora_config_reach_the_adapter_and_a_change_of_them_is_no_resume(edited, model_of, pairs):
    options = (
        'LoraConfig(\n        layers_to_transform=[1], rank_pattern={"q_proj": 2}, alpha_pattern={"experts": %d},\n'
    )
    result = edited("LoraConfig(\n", options % 3)
    tensors = reference.final_tensors(result)
    assert all(".layers.1." in key for key in tensors)
    assert len(tensors["base_model.model.model.layers.1.self_attn.q_proj.lora_A.weight"]) == 2
    loss = mean_loss(
        with_adapter(stock_model(model_of("mixtral"), bits=4), result.final), chat_rows(pairs["eval_data"])
    )
    assert loss.item() == pytest.approx(result.series("eval/loss")[-1], rel=1e-4)
    assert "other adapters" in edited("LoraConfig(\n", options % 5, launch=refused)


def test_new_defaults_reach_the_run(model_of, pairs, tmp_path):
    source = (ROOT / "recipes" / "qlora_moe.py").read_text()
    new = f'    data: str = flag("{pairs["data"]}")\n    use_rslora: bool = flag(True)\n    lora_r: int = flag(4,'
    (tmp_path / "mine.py").write_text(source.replace("    lora_r: int = flag(16,", new))
    flags = pairs | {"model": model_of("mixtral"), "max_steps": 3, "learning_rate": 0.01}
    by_default = run(tmp_path / "mine.py", output_dir=tmp_path / "a", **flags | {"data": None})
    by_flags = run("qlora_moe", "--use_rslora", lora_r=4, output_dir=tmp_path / "b", **flags)
    reference.assert_same_weights(by_default, by_flags, exact=True)


def test_every_example_edit_passes_ruff_and_mypy_once_it_is_applied(tmp_path):
    copies = [
        new.copy_recipe(recipe.stem, str(tmp_path / f"{recipe.stem}_{edit}"), edit)
        for recipe in ROOT.glob("recipes/*.py")
        for edit in new.edits_of(recipe)
    ]
    assert len(copies) >= 9
    for words in (["ruff", "check", "--config"], ["mypy", "--config-file"]):
        command_line = [sys.executable, "-m", *words, "pyproject.toml", *copies]
        result = subprocess.run(command_line, cwd=ROOT, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout
