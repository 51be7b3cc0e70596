"""Scores in `eval` and during training, warnings about the data, and what a team reads of a run."""

import json

import pytest
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.harness import command, run
from tests.tiny import make_pairs, write_jsonl

OWN_SCORE = "def length(answer, expected, row):\n    return len(answer) + row['bonus']\n"
CALL = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "add", "arguments": {"n": 1}}}]}


def chat(number):
    turns = [("user", f"{number}?"), ("assistant", "red 1"), ("user", "And?"), ("assistant", "blue 2")]
    return {"messages": [{"role": role, "content": text} for role, text in turns], "bonus": number}


def test_own_scores_of_all_turns_are_paired_with_the_base_and_logged_in_training(model_of, tmp_path):
    (tmp_path / "mine.py").write_text(OWN_SCORE)
    data, score = write_jsonl(tmp_path / "chats.jsonl", list(map(chat, range(4)))), f"{tmp_path}/mine.py:length"
    flags = {"model": model_of(), "data": data, "eval_data": data, "learning_rate": 0.02, "max_steps": 25}
    flags["accept"] = "held_out_leak"
    result = run("qlora_moe", output_dir=tmp_path / "run", eval_score=score, eval_steps=25, **flags)

    def scores(*words, **flags):
        command(
            "eval", result.folder, *words, data=data, accept="held_out_leak", output=tmp_path / "scores.json", **flags
        )
        return json.loads((tmp_path / "scores.json").read_text())

    assert scores(score=score)["score"] == pytest.approx(result.series("eval/score")[-1])
    found = scores("--base", score=score, turns="all", max_new_tokens=5)
    assert [sample["expected"] for sample in found["samples"]] == ["red 1", "blue 2"] * 4
    assert found["score"] == pytest.approx(sum(len(sample["answer"]) for sample in found["samples"]) / 8 + 1.5)
    assert found["score_difference"] == pytest.approx(found["score"] - found["base"]["score"])
    for key in ("score", "score_difference"):
        assert found[f"{key}_interval"][0] <= found[key] <= found[f"{key}_interval"][1]
    assert scores(score="none")["loss"] == pytest.approx(result.series("eval/loss")[-1], rel=1e-4)
    assert "FILE.py:function" in command("eval", result.folder, data=data, score="numbr", expect=2)


def test_a_run_that_would_teach_the_wrong_thing_says_so_last(model_of, tmp_path):
    def last_line(rows, **flags):
        data = write_jsonl(tmp_path / "rows.jsonl", rows)
        return run(
            "coder_sft", "--dry_run", model=model_of(), data=data, output_dir=tmp_path, **flags
        ).output.splitlines()[-1]

    calls = [{"messages": [*chat(number)["messages"][:3], CALL]} for number in range(4)]
    assert "--accept template_drops" in last_line(calls, expect=2)
    assert "warning" not in last_line(calls, chat_template="chatml_tools")
    length = last_line(make_pairs(20), max_length=40).partition("them. --max_length ")[2].split()[0]
    assert "warning" not in last_line(make_pairs(20), max_length=length)


def test_a_slice_of_a_file_and_a_named_split_of_a_folder(prepare, tmp_path):
    (tmp_path / "data").mkdir()
    for split, count in (("train_sft", 6), ("train_gen", 2), ("test_sft", 3)):
        path = write_jsonl(tmp_path / "data" / f"{split}-00000-of-00001.jsonl", make_pairs(count))
    data = prepare(tmp_path / "data", data_split="train_sft", eval_split="test_sft")
    assert (len(data.train), len(data.held_out)) == (6, 3)
    data = prepare(path, data_split="train[:1]", eval_split="train[1:]")
    assert [row.origin[-1] for rows in (data.train, data.held_out) for row in rows] == ["1", "2", "3"]


def test_a_run_has_its_name_its_facts_and_its_config_file_wherever_a_team_looks(model_of, pairs, tmp_path):
    (tmp_path / "settings.yaml").write_text("lora_r: 32\nlora_targets: q_proj\n")
    flags = {"model": model_of(), "max_steps": 2, "config": tmp_path / "settings.yaml", **pairs}
    result = run("qlora_moe", output_dir=tmp_path / "a", run_name="wide", report_to="tensorboard", **flags)
    record = json.loads((result.folder / "run.json").read_text())
    assert record["date"].startswith("20") and record["version"] and record["gpus"] == [] and "git_commit" in record
    assert min(result.series("train/peak_memory_gb")) > 0.1 and min(result.series("train/tokens_per_second")) > 0
    events = EventAccumulator(str(result.folder / "runs" / "wide")).Reload()
    assert [event.value for event in events.Scalars("train/loss")] == pytest.approx(result.series("train/loss"))
    assert "--lora_r=32" in (result.final / "README.md").read_text()

    run("qlora_moe", output_dir=tmp_path / "b", lora_r=2, **flags)
    plot = {"output": tmp_path / "speed.svg", "metric": "train/tokens_per_second"}
    assert "wide" in command("compare", tmp_path / "a", tmp_path / "b", **plot)
    assert "b (report_to=none, lora_r=2)" in plot["output"].read_text()

    output = command("export", result.folder, format="vllm", output_dir=tmp_path / "served")
    tensors = load_file(tmp_path / "served" / "adapter_model.safetensors")
    added = [tensor for key, tensor in tensors.items() if "v_proj" in key]
    assert "--max-lora-rank 32" in output and len(added) == 4 and not any(tensor.any() for tensor in added)
