"""What a run says about its data before it trains."""

import json
import shutil

from safetensors.torch import load_file, save_file

from tests.harness import refused, run
from tests.reference import chat_rows
from tests.tiny import make_pairs, write_jsonl


def test_dry_run_shows_and_writes_the_tokens_without_weights(model_of, pairs, tmp_path):
    model = shutil.copytree(model_of(), tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    result = run(
        "qlora_moe", "--dry_run", model=model, output_dir=tmp_path / "out", ranks=2, cache_dir=tmp_path, **pairs
    )
    expected = chat_rows(pairs["data"])
    assert [tuple(json.loads(line).values()) for line in (result.folder / "preview.jsonl").open()] == expected
    assert (result.plan["rows"], result.plan["steps"], result.plan["tokens"]) == (
        10,
        3,
        sum(len(ids) for ids, _ in expected),
    )
    assert f"[[{make_pairs(1)[0]['response']}<|im_end|>]]" in result.output and "Row lengths" in result.output
    assert result.output.count("Wrote the token cache") == 2  # training and held-out rows, once for both ranks
    bad = write_jsonl(tmp_path / "bad.jsonl", [*make_pairs(1), {"prompt": "a", "response": None}])
    assert "bad.jsonl, line 2" in refused("qlora_moe", model=model, data=bad, output_dir=tmp_path / "out")


def test_a_stop_token_that_was_never_learned_is_announced(model_of, pairs, tmp_path):
    model = shutil.copytree(model_of(), tmp_path / "model")
    tensors = load_file(model / "model.safetensors")
    tensors["lm_head.weight"][-5:] = tensors["lm_head.weight"][1].clone()
    save_file(tensors, model / "model.safetensors")
    for number, (folder, saved, warned) in enumerate(
        [(model, "none", True), (model, "lm_head", False), (model_of(), "none", False)]
    ):
        result = run(
            "coder_sft",
            "--use_lora",
            model=folder,
            modules_to_save=saved,
            max_steps=1,
            output_dir=tmp_path / str(number),
            **pairs,
        )
        assert ("never learned its stop token <|im_end|>" in result.output) == warned


def test_a_run_inside_its_data_folder_resumes(model_of, tmp_path):
    write_jsonl(tmp_path / "rows.jsonl", make_pairs(9))
    flags = {"model": model_of(), "data": tmp_path, "output_dir": tmp_path / "run", "cache_dir": tmp_path / "cache"}
    run("qlora_moe", max_steps=2, stop_after_steps=1, **flags)
    assert "Resuming from" in run("qlora_moe", max_steps=2, **flags).output
