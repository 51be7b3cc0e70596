"""Which settings name a run's folder and must stay the same."""

import dataclasses
from dataclasses import make_dataclass
from pathlib import Path

import pytest

from common.data.columns import Layout
from common.data.encode import Encoding
from common.errors import UserError
from common.files import check_format, digest, write_json
from common.flags import Flags, flag
from common.parser import parse
from common.run import RunFolder
from common.run.folder import write_record
from common.run.identity import identity_of, refuse_differences, without_secrets
from llm_recipes.compat.constants import FREE, LATER_FREE


def config_of(*words, **own):
    """A copy of a recipe with its `own` flags and their defaults."""
    fields = [(name, type(default), flag(default)) for name, default in own.items()]
    return parse(make_dataclass("Config", fields, bases=(Flags,)), ["--data", "chats.jsonl", *words])


def folder_of(*words, **own):
    return RunFolder(config_of(*words, **own), "mine.py", 4).path


def test_a_new_flag_counts_only_where_it_is_used():
    assert (
        folder_of() == folder_of(bias=0.5) == folder_of("--bias", "0.5", bias=0.5) != folder_of("--bias", "1", bias=0.5)
    )
    before = identity_of(config_of(), {})
    unused, used = config_of("--bias", "0.5", bias=0.5), config_of("--bias", "1", bias=0.5)
    refuse_differences(Path("run"), before, identity_of(unused, {}), unused)
    with pytest.raises(UserError, match="bias: was None, is now 1"):
        refuse_differences(Path("run"), before, identity_of(used, {}), used)


def test_a_new_field_leaves_a_cache_key_as_it_is():
    later = make_dataclass("Later", [("train_on", str, "all")], bases=(Encoding,), frozen=True)
    assert (
        later(Layout(), 8, 9).hashed()
        == Encoding(Layout(), 8, 9).hashed()
        != later(Layout(), 8, 9, train_on="last").hashed()
    )


def test_the_released_folder_of_a_copy_with_its_own_flags_is_found_at_every_start(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").touch()
    own = {"bias": 0.5, "stop_token": "</s>"}
    # As the release named it: from every setting, with any `_token` hidden.
    settings = dataclasses.asdict(config_of(**own)) | {"stop_token": "***"}
    named_from = {name: value for name, value in settings.items() if name not in FREE | LATER_FREE}
    folder = Path("runs") / f"mine-SmolLM2-135M-Instruct-chats-{digest([named_from, 4])[:6]}"
    folder.mkdir(parents=True)
    record = {"format_version": 1, "id": "a", "settings": settings}
    write_json(folder / "run.json", record)
    earlier = folder_of()  # a run of the same copy, from before it had those flags
    earlier.mkdir()
    write_record(earlier, config_of(), Path("mine.py"), None, {})
    for _ in range(3):
        assert folder_of(**own) == folder_of(**own, later=1) == folder
        assert folder not in (folder_of("--bias", "1", **own), folder_of("--later", "2", **own, later=1))
        record = write_record(folder, config_of(**own, later=1), Path("mine.py"), record, {})


def test_two_stop_tokens_make_two_runs_and_two_credentials_one():
    assert folder_of("--stop_token", "<a>", stop_token="") != folder_of("--stop_token", "<b>", stop_token="")
    assert folder_of("--hub_token", "hush", hub_token="") == folder_of("--hub_token", "hush2", hub_token="")
    assert "hush" not in without_secrets("--my_service_key", "hush")


def test_only_known_flags_must_not_be_negative():
    assert config_of("--bias", "-1e-3", bias=0.5).bias == -1e-3
    assert config_of("--max_steps", "-1").max_steps is None
    for name in ("max_steps", "learning_rate", "weight_decay"):
        with pytest.raises(UserError, match=f"--{name} is -2"):
            config_of(f"--{name}", "-2", weight_decay=0.1)


def test_older_formats_open_and_newer_ones_are_refused():
    check_format(1, 2, Path("run.json"))
    with pytest.raises(UserError, match="format version 3"):
        check_format(3, 2, Path("run.json"))


def test_only_secrets_are_kept_out_of_the_record():
    prompt = "Is https://example.com/faq right? Say so."
    assert without_secrets("system_prompt", prompt) == prompt and without_secrets("lora_key", True) is True
    assert without_secrets("regenerate_url", "http://me:hush@localhost/v1?key=hush") == "http://***@localhost/v1"
    assert without_secrets("--hub_token", "hush") == without_secrets("wandb_key", "hush") == "***"
