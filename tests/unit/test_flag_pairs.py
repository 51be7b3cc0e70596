"""Flags that meet: each takes effect, or is refused."""

import pytest

from common import Flags, UserError
from common.data import load_tokenizer, prepare_data
from common.hub import transformers_config
from common.parser import help_text
from recipes.qlora_moe import Config
from tests.tiny import make_pairs, tuning_flags, write_jsonl


def test_a_mixture_takes_both_splits(model_of, tmp_path):
    files = [str(write_jsonl(tmp_path / f"{seed}.jsonl", make_pairs(10, seed=seed))) for seed in (1, 2)]
    splits = {"data_split": "train[:6]", "eval_split": "train[6:]"}
    flags = tuning_flags(model=model_of(), mix=files, cache_dir=tmp_path / "cache", **splits)
    data = prepare_data(flags, load_tokenizer(flags))
    assert (len(data.train), len(data.held_out)) == (12, 8)


def test_a_token_cache_has_no_splits(prepare, tmp_path):
    prepare(write_jsonl(tmp_path / "pairs.jsonl", make_pairs(10)))
    (cache,) = tmp_path.glob("cache/tokens/*/cache.json")
    with pytest.raises(UserError, match="has no split"):
        prepare(cache.parent, data_split="train[:6]")


def test_rope_scaling_takes_a_base_and_refuses_an_unknown_key(model_of):
    for scaling in ('{"rope_theta": 777}', '{"rope_type": "default", "rope_theta": 777}'):
        assert transformers_config(Flags(model=model_of(), rope_scaling=scaling)).rope_parameters["rope_theta"] == 777
    with pytest.raises(UserError, match="beta_fats"):
        transformers_config(Flags(model=model_of(), rope_scaling='{"rope_type": "yarn", "factor": 2, "beta_fats": 9}'))


def test_help_lists_common_flags_apart_from_the_recipes():
    own = help_text(Config).partition("this recipe:")[2].partition("\n\n")[0]
    assert "--ep_size" in own
    assert "--sp_size" not in own


@pytest.mark.parametrize("name", ["notes.txt", "notes.jsonl"])
def test_one_bad_byte_names_its_line(name, prepare, tmp_path):
    lines = [f'{{"text": "café {number}"}}' if "json" in name else f"café {number}" for number in range(200)]
    (tmp_path / name).write_bytes("\n".join(lines).encode().replace(b" 150", b"\x92150"))
    with pytest.raises(UserError, match="line 151.*--encoding"):
        prepare(tmp_path / name)
