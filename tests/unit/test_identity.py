"""Which settings name a run's folder and must stay the same."""

from dataclasses import make_dataclass
from pathlib import Path

import pytest

from common.data.columns import Layout
from common.data.encode import TokenizeOptions
from common.errors import UserError
from common.files import check_format, write_json
from common.flags import RecipeFlags, flag
from common.parser import parse
from common.run.identity import default_folder, identity_of, refuse_differences, request_of
from common.run.settings import without_secrets


def config_of(*words, **own):
    """A copy of a recipe with its `own` flags and their defaults."""
    fields = [(name, type(default), flag(default)) for name, default in own.items()]
    return parse(make_dataclass("Config", fields, bases=(RecipeFlags,)), ["--data", "chats.jsonl", *words])


def folder_of(*words, **own):
    config = config_of(*words, **own)
    return default_folder(config, Path("mine.py"), request_of(config, 4))


def store_run(config, **chosen):
    """Writes the record of a run that began with this config, and chose these values."""
    request = request_of(config, 4)
    folder = default_folder(config, Path("mine.py"), request)
    folder.mkdir(parents=True)
    facts = {"recipe": "mine", "request": request, "chosen": list(chosen), "settings": request | chosen}
    write_json(folder / "run.json", {"format_version": 2} | facts)
    return folder


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_new_flag_counts_only_where_it_is_used():
    folder = store_run(config_of())
    assert folder_of(bias=0.5) == folder_of("--bias", "0.5", bias=0.5) == folder
    assert folder_of("--bias", "1", bias=0.5) != folder
    before = identity_of(config_of(), {})
    unused, used = config_of("--bias", "0.5", bias=0.5), config_of("--bias", "1", bias=0.5)
    refuse_differences(Path("run"), before, identity_of(unused, {}), unused)
    with pytest.raises(UserError, match="bias: was None, is now 1"):
        refuse_differences(Path("run"), before, identity_of(used, {}), used)


def test_a_new_field_leaves_a_cache_key_as_it_is():
    later = make_dataclass("Later", [("train_on", str, "all")], bases=(TokenizeOptions,), frozen=True)
    assert (
        later(Layout(), 8, 9).hashed()
        == TokenizeOptions(Layout(), 8, 9).hashed()
        != later(Layout(), 8, 9, train_on="last").hashed()
    )


def test_a_run_is_found_with_the_value_that_it_chose_and_with_no_other():
    folder = store_run(config_of(), learning_rate=0.25)
    assert folder_of() == folder_of("--learning_rate", "0.25") == folder_of("--save_steps", "3") == folder
    assert folder_of("--learning_rate", "0.5") != folder


def test_an_edited_default_makes_another_run():
    folder = store_run(config_of(bias=0.5))
    assert folder_of(bias=0.5) == folder_of("--bias", "0.5", bias=0.7) == folder
    assert folder_of(bias=0.7) != folder


def test_two_stop_tokens_make_two_runs_and_two_credentials_one():
    assert folder_of("--stop_token", "<a>", stop_token="") != folder_of("--stop_token", "<b>", stop_token="")
    assert folder_of("--hub_token", "hush", hub_token="") == folder_of("--hub_token", "hush2", hub_token="")
    assert "hush" not in without_secrets("--my_service_key", "hush")


def test_only_known_flags_must_not_be_negative():
    assert config_of("--bias", "-1e-3", bias=0.5).bias == -1e-3
    assert config_of("--max_steps", "-1").max_steps is None
    for name in ("max_steps", "learning_rate"):
        with pytest.raises(UserError, match=f"--{name} is -2"):
            config_of(f"--{name}", "-2")


def test_older_formats_open_and_newer_ones_are_refused():
    check_format(1, 2, Path("run.json"))
    with pytest.raises(UserError, match="format version 3"):
        check_format(3, 2, Path("run.json"))


def test_only_secrets_are_kept_out_of_the_record():
    prompt = "Is https://example.com/faq right? Say so."
    assert without_secrets("system_prompt", prompt) == prompt and without_secrets("lora_key", True) is True
    assert without_secrets("regenerate_url", "http://me:hush@localhost/v1?key=hush") == "http://***@localhost/v1"
    assert without_secrets("--hub_token", "hush") == without_secrets("wandb_key", "hush") == "***"
