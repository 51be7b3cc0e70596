"""vLLM's own classes load our results on the CPU, and lm-evaluation-harness reads numbers as we do."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from fast_lm.inference.scores import last_number
from tests.harness import ROOT, command, run
from tests.tiny import VOCAB

pytestmark = pytest.mark.engines
SHAPE = {"head_dim": 32}  # the smallest that vLLM's attention takes
HARNESS = """
import json, pathlib, sys, yaml, lm_eval
from lm_eval.api.metrics import exact_match_hf_evaluate as match
from lm_eval.filters.extraction import RegexFilter

task = yaml.safe_load((pathlib.Path(lm_eval.__file__).parent / "tasks/gsm8k/gsm8k.yaml").read_text())
(flexible,) = [own["filter"][0] for own in task["filter_list"] if own["name"] == "flexible-extract"]
extract = RegexFilter(flexible["regex_pattern"], flexible["group_select"])
rules = {key: task["metric_list"][0][key] for key in ("regexes_to_ignore", "ignore_case", "ignore_punctuation")}
pairs = json.loads(pathlib.Path(sys.argv[1]).read_text())
found = extract.apply([[answer] for answer, _ in pairs], [{}] * len(pairs))
print(json.dumps([bool(match(own, [pair[1]], **rules)["exact_match"]) for own, pair in zip(found, pairs)]))
"""


@pytest.fixture
def loaded(python, tmp_path):
    def load(kind, model, folder):
        python(Path(__file__).with_name("vllm_loaders.py"), kind, model, folder, tmp_path / "loaded.pt")
        return torch.load(tmp_path / "loaded.pt", weights_only=True)

    return load


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_vllms_adapter_is_the_difference_of_the_merged_model_from_the_base(family, loaded, model_of, pairs, tmp_path):
    model = model_of(family, **SHAPE)
    run("qlora_moe", model=model, output_dir=tmp_path / "run", max_steps=2, learning_rate=0.01, **pairs)
    for layout in ("vllm", "merged"):
        command("export", tmp_path / "run", format=layout, dtype="fp32", output_dir=tmp_path / layout)
    base, merged = (load_file(folder / "model.safetensors") for folder in (model, tmp_path / "merged"))
    changes = {key.removesuffix(".weight"): merged[key] - base[key] for key in base if (merged[key] != base[key]).any()}
    assert any(".experts." in key for key in changes) == (family == "qwen3_moe")
    updates = loaded("adapter", model, tmp_path / "vllm")
    updates = {name: update for name, update in updates.items() if update.any()}  # an expert may have had no token
    torch.testing.assert_close(updates, changes, atol=1e-6, rtol=1e-3)


@pytest.mark.parametrize(
    ("kind", "script", "flags"),
    [
        ("eagle3", "recipes/eagle_draft.py", {"draft_vocab_size": VOCAB // 2}),
        (
            "dspark",
            "examples/eagle_draft/dspark.py",
            {"draft_layers": 2, "markov_rank": 8, "block_size": 3, "anchors": 2},
        ),
    ],
)
def test_vllms_draft_holds_every_weight_of_ours(kind, script, flags, loaded, model_of, pairs, tmp_path):
    model = model_of("qwen3", num_hidden_layers=8, **SHAPE)
    final = run(ROOT / script, model=model, output_dir=tmp_path / "run", max_steps=2, **flags | pairs).final
    theirs, ours = loaded(kind, model, final), load_file(final / "model.safetensors")
    borrowed = [name for name, weight in theirs.items() if weight.isnan().any()]
    unused = {"model.mask_embedding"}  # a placeholder in vLLM's DSpark
    assert set(borrowed) <= unused | {"model.embed_tokens.weight", "lm_head.weight"} - ours.keys()

    def values(tensors):  # vLLM joins some matrices, and pads others with zeros
        every = torch.cat([tensor.flatten() for tensor in tensors if tensor.is_floating_point()])
        return every[every != 0].sort().values

    assert torch.equal(values(own for name, own in theirs.items() if name not in borrowed), values(ours.values()))


def test_the_number_score_is_the_harnesss_flexible_extraction(python, shared, tmp_path):
    solutions = [json.loads(line)["answer"] for line in (shared / "data" / "gsm8k_test.jsonl").read_text().splitlines()]
    pairs = []
    for solution in solutions:
        steps, _, number = solution.rpartition("#### ")
        answers = [
            solution,
            steps,
            steps[: len(steps) // 2],
            f"It is ${number}.",
            f"{number}.00",
            f"{number}, or so...",
        ]
        pairs += [(answer, solution) for answer in answers]
    (tmp_path / "pairs.json").write_text(json.dumps(pairs))
    theirs = json.loads(python("-c", HARNESS, tmp_path / "pairs.json").splitlines()[-1])
    assert [last_number(answer) == last_number(expected) for answer, expected in pairs] == theirs
    assert 0.2 < sum(theirs) / len(theirs) < 0.8
