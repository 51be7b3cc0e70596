"""`llm-recipes eval`, `chat` and `export`, on runs, checkpoints and exports."""

import shutil
import sys

import pytest
import torch
from huggingface_hub import ModelCard
from safetensors.torch import load_file

from common.files import read_json
from common.run.curves import panels_of
from tests.decoders import make_decoder
from tests.harness import command, run
from tests.reference import chat_rows, mean_loss, stock_model, with_adapter

QUICK = {"max_steps": 3, "learning_rate": 1e-2, "lora_r": 4, "eval_steps": 1, "save_steps": 1, "warmup_steps": 0}


@pytest.fixture
def score(pairs, tmp_path):
    def score(path, *words):
        command("eval", path, "--data", pairs["eval_data"], "--output", tmp_path / "score.json", *words)
        return read_json(tmp_path / "score.json")

    return score


def assert_ready_to_upload(folder, tmp_path):
    assert ModelCard.load(folder / "README.md").data.pipeline_tag == "text-generation"
    for path in folder.iterdir():
        assert str(tmp_path.parent).encode() not in path.read_bytes(), path


def test_a_stopped_qlora_run_is_scored_in_4_bits_and_exported(score, model_of, pairs, tmp_path):
    result = run(
        "qlora_moe",
        model=model_of("mixtral"),
        output_dir=tmp_path / "a run",
        ranks=2,
        stop_after_steps=2,
        **pairs,
        **QUICK,
    )
    losses = result.series("eval/loss")
    found = score(result.folder, "--base")
    assert [found["base"]["loss"], found["loss"]] == pytest.approx([losses[0], losses[2]], rel=1e-5)
    assert found["rows"] == 3 and found["exact_match"] == 0 and found["samples"] != found["base"]["samples"]
    command("export", result.folder / "checkpoint-1", format="peft", output_dir=tmp_path / "peft")
    model = with_adapter(stock_model(model_of("mixtral"), 4), tmp_path / "peft")
    assert mean_loss(model, chat_rows(pairs["eval_data"])).item() == pytest.approx(losses[1], rel=1e-5)
    assert score(tmp_path / "peft")["loss"] == pytest.approx(losses[1], rel=1e-5)
    assert_ready_to_upload(tmp_path / "peft", tmp_path)
    assert list(panels_of({"": result.metrics})) == ["loss", "lr", "grad_norm"]


def test_a_zero_lora_run_has_an_adapter_and_an_fp32_export(score, model_of, pairs, tmp_path):
    flags = pairs | QUICK | {"dtype": "bf16", "learning_rate": 1e-3, "only_optimize_lora": True}
    result = run("zero_lora", model=model_of(), output_dir=tmp_path / "run", **flags)
    outputs = {}
    for name, words in {"peft": [], "fp32": ["--dtype", "fp32"], "bf16": ["--dtype", "bf16"]}.items():
        layout = "peft" if name == "peft" else "merged"
        outputs[name] = command("export", result.folder, "--format", layout, "--output_dir", tmp_path / name, *words)
        assert_ready_to_upload(tmp_path / name, tmp_path)
    assert "of the update" in outputs["bf16"] and "of the update" in result.output
    expected = mean_loss(with_adapter(stock_model(model_of()), tmp_path / "peft"), chat_rows(pairs["eval_data"])).item()
    assert score(tmp_path / "fp32", "--dtype", "fp32")["loss"] == pytest.approx(expected, rel=1e-5)
    assert "is not empty" in command(
        "export", result.folder, "--format", "peft", "--output_dir", tmp_path / "peft", expect=2
    )


def test_a_whole_models_checkpoint_and_what_vllm_cannot_load(score, model_of, pairs, tmp_path):
    flags = {"model": model_of("granitemoe"), **pairs, **QUICK}
    full = run("coder_sft", output_dir=tmp_path / "full", **flags | {"lora_r": None})
    losses = full.series("eval/loss")
    assert score(full.folder / "checkpoint-2")["loss"] == pytest.approx(losses[2], rel=1e-5)
    found = score(full.folder, "--base")
    assert [found["base"]["loss"], found["loss"]] == pytest.approx([losses[0], losses[3]], rel=1e-5)
    saved = run(
        "coder_sft", "--use_lora", modules_to_save="embed_tokens,lm_head", output_dir=tmp_path / "saved", **flags
    )
    assert score(saved.folder)["loss"] == pytest.approx(saved.series("eval/loss")[-1], rel=1e-5)
    for folder in (full.folder, saved.folder):
        assert "--format merged" in command(
            "export", folder, "--format", "vllm", "--output_dir", tmp_path / "out", expect=2
        )
    assert not list(tmp_path.glob("*out"))
    (full.folder / "checkpoint-2" / "rank0-0.safetensors").write_bytes(b"cut")
    assert "damaged" in command("chat", full.folder / "checkpoint-2", expect=2)


@pytest.mark.parametrize(
    ("family", "block", "names"),
    [
        ("mixtral", "block_sparse_moe", "w1 w3 w2"),
        ("qwen3_moe", "mlp", "gate_proj up_proj down_proj"),
        ("granitemoe", "block_sparse_moe", "gate_proj up_proj down_proj"),
        ("gpt_oss", None, None),
    ],
)
def test_the_vllm_layout_holds_pefts_update(family, block, names, score, model_of, pairs, tmp_path):
    base = model_of(family) if names else make_decoder(tmp_path / "base", family)
    flags = {"use_rslora": family == "mixtral", "lora_expert_r": None if names else 4}  # one rank needs no padding
    result = run("qlora_moe", model=base, output_dir=tmp_path / "run", **flags, **pairs, **QUICK)
    command("export", result.folder, "--format", "vllm", "--output_dir", tmp_path / "vllm")
    tensors, config = (
        load_file(tmp_path / "vllm/adapter_model.safetensors"),
        read_json(tmp_path / "vllm/adapter_config.json"),
    )
    assert score(tmp_path / "vllm")["loss"] == pytest.approx(result.series("eval/loss")[-1], rel=1e-5)
    if not names:
        stacked = load_file(result.final / "adapter_model.safetensors")
        assert tensors.keys() == stacked.keys() and all(tensors[key].equal(stacked[key]) for key in stacked)
        return
    before, merged = (
        stock_model(base).state_dict(),
        with_adapter(stock_model(base), result.final).merge_and_unload().state_dict(),
    )

    def update(name):
        down, up = (tensors.pop(f"base_model.model.{name}.lora_{letter}.weight") for letter in "AB")
        return up @ down * config["lora_alpha"] / config["r"]

    for key in filter(lambda key: "proj" in key, before):
        if ".experts." in key:
            path, parts = (
                f"model.layers.{key.split('.')[2]}.{block}.experts",
                names.split()[:2] if "gate_up" in key else names.split()[2:],
            )
            found = torch.stack(
                [torch.cat([update(f"{path}.{expert}.{part}") for part in parts]) for expert in range(8)]
            )
        else:
            found = update(key.removesuffix(".weight"))
        torch.testing.assert_close(found, merged[key] - before[key], atol=1e-6, rtol=1e-4)
    assert not tensors


def test_gguf_calls_llama_cpps_programs_and_writes_a_modelfile(model_of, pairs, tmp_path):
    """Two scripts stand in for them here. docs/tutorial.md has the figures of the real ones."""
    result = run(
        "coder_sft", model=model_of(), output_dir=tmp_path / "run", max_steps=1, system_prompt='Say """{{x}}', **pairs
    )
    words = ["export", result.folder, "--format", "gguf", "--quantize", "Q8_0", "--output_dir", tmp_path / "gguf"]
    assert "--llama_cpp" in command(*words, expect=2, env={"PATH": "/nowhere"})
    (programs := tmp_path / "llama cpp" / "build" / "bin").mkdir(parents=True)
    (programs.parents[1] / "convert_hf_to_gguf.py").write_text(
        "import shutil, sys; shutil.copy(sys.argv[1] + '/model.safetensors', sys.argv[-1])"
    )
    (programs / "llama-quantize").write_text(f"#!{sys.executable}\nimport shutil, sys; shutil.copy(*sys.argv[1:3])")
    (programs / "llama-quantize").chmod(0o755)
    command(*words, "--llama_cpp", programs.parents[1], "--dtype", "fp32")
    assert (tmp_path / "gguf/model-Q8_0.gguf").read_bytes() == (result.final / "model.safetensors").read_bytes()
    text = (tmp_path / "gguf/Modelfile").read_text()
    assert text.startswith("FROM ./model-Q8_0.gguf\n") and '\nPARAMETER stop "<|im_end|>"\n' in text
    assert '{{ "<|im_end|>\\n<|im_start|>assistant\\n" }}' in text and text.count('"""') == 2
    assert_ready_to_upload(tmp_path / "gguf", tmp_path)
    shutil.rmtree(programs)


def test_eval_reads_a_file_in_the_runs_encoding(score, model_of, pairs, tmp_path):
    data = tmp_path / "czech.csv"
    data.write_bytes("prompt,response\nŘekni,žluťoučký\nKůň,ďábel\n".encode("cp1250"))
    flags = pairs | {"data": data, "eval_data": data, "encoding": "cp1250", "max_steps": 1, "accept": "held_out_leak"}
    result = run("coder_sft", model=model_of(), output_dir=tmp_path / "run", **flags)
    assert score(result.folder, "--data", data, "--accept", "held_out_leak")["loss"] == pytest.approx(
        result.series("eval/loss")[-1], rel=1e-5
    )
