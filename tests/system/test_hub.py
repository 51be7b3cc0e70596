"""Data sets, models and uploads, against a local server. The hub's client reads its address when it is imported, so
each command is a new process."""

import json
import os
import subprocess
import sys

import pytest

from tests.harness import ROOT, as_arguments
from tests.hub_server import local_hub
from tests.tiny import make_pairs


@pytest.fixture
def hub(tmp_path):
    with local_hub() as hub:

        def python(*words, status=0, **flags):
            environment = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "home"), "HF_HUB_DISABLE_XET": "1"}
            environment |= {"HF_TOKEN": "local", "HF_UPDATE_DOWNLOAD_COUNTS": "0", "HF_HUB_DISABLE_TELEMETRY": "1"}
            command = [sys.executable, *map(str, words), *as_arguments(flags)]
            done = subprocess.run(command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True)
            assert done.returncode == status, done.stdout + done.stderr[-3000:]
            return done.stdout + done.stderr

        hub.python = python
        yield hub


def shards(seed):
    rows = {f"train_sft-{n:05d}-of-00008.jsonl": make_pairs(40, seed + n) for n in range(8)}
    rows["test_sft-00000-of-00001.jsonl"] = make_pairs(5, 99)
    files = {name: "".join(json.dumps(row) + "\n" for row in own).encode() for name, own in rows.items()}
    splits = "".join(f"  - split: {name}\n    path: {name}-*\n" for name in ("train_sft", "test_sft"))
    return files | {"README.md": f"---\nconfigs:\n- config_name: default\n  data_files:\n{splits}---\n".encode()}


def test_a_run_reads_a_part_of_a_named_split_resumes_on_its_commit_and_is_uploaded(hub, model_of, tmp_path):
    model = {path.name: path.read_bytes() for path in model_of().iterdir()}
    model["layers-0.safetensors"] = model.pop("model.safetensors")
    model["model.safetensors.index.json"] = json.dumps({"weight_map": {"any": "layers-0.safetensors"}}).encode()
    hub.repos |= {"team/chats": [shards(0)], "team/model": [model]}
    flags = {"model": "team/model", "data": "team/chats", "output_dir": tmp_path / "run", "max_samples": 8}
    flags |= {"max_steps": 2, "cache_dir": tmp_path / "cache", "global_batch_size": 2}
    assert "the splits ['train_sft', 'test_sft']" in hub.python("recipes/qlora_moe.py", status=2, **flags)

    flags |= {"data_split": "train_sft", "eval_split": "test_sft[:3]"}
    assert "8 rows to train on" in (output := hub.python("recipes/qlora_moe.py", stop_after_steps=1, **flags))
    assert "3 held out" in output and len({name for name in hub.downloads if name.startswith("train")}) <= 2
    assert json.loads((tmp_path / "run" / "run.json").read_text())["data_commits"] == {"team/chats": f"{1:040d}"}
    hub.repos["team/chats"].append(shards(50))
    assert "Resuming from" in hub.python("recipes/qlora_moe.py", **flags | {"cache_dir": tmp_path / "other"})

    scored = {"data": "team/chats", "eval_split": "train_sft[:2]", "output": tmp_path / "scores.json"}
    hub.python("-m", "llm_recipes", "eval", tmp_path / "run", data_revision=1, max_new_tokens=1, **scored)
    expected = {sample["expected"] for sample in json.loads(scored["output"].read_text())["samples"]}
    assert expected == {row["response"] for row in make_pairs(2)}  # of the first commit

    export = {"format": "peft", "output_dir": tmp_path / "out", "push_to_hub": "team/tuned"}
    hub.python("-m", "llm_recipes", "export", tmp_path / "run", **export)
    assert hub.private == {"team/tuned": True}
    assert hub.repos["team/tuned"][-1] == {path.name: path.read_bytes() for path in (tmp_path / "out").iterdir()}
