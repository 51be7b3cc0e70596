"""What we assume of the machine and of the hub."""

import types

import httpx
import pytest
from huggingface_hub.errors import GatedRepoError

from common import UserError, hub
from common.origin import ModelSource
from fast_lm.plan.host import host_memory


@pytest.mark.parametrize(
    ("line", "file"), [("0::/job/step", "job/memory.max"), ("4:memory:/job", "memory/job/memory.limit_in_bytes")]
)
def test_a_cgroups_limit_counts(line, file, tmp_path):
    (tmp_path / file).parent.mkdir(parents=True)
    (tmp_path / file).write_text("12345\n")
    (tmp_path / "memory.max").write_text("max\n")
    (tmp_path / "own").write_text(f"3:cpu:/other\n{line}\n")
    assert host_memory(tmp_path, tmp_path / "own") == 12345


def test_a_blob_that_links_to_a_shared_store_is_not_hashed(tmp_path):
    (tmp_path / "blobs" / "ab").mkdir(parents=True)
    (tmp_path / "blobs" / "ab" / "other-hash").write_text("weights")
    (tmp_path / "blobs" / ("f" * 64)).symlink_to("ab/other-hash")
    (tmp_path / "model.safetensors").symlink_to(f"blobs/{'f' * 64}")
    assert hub._sha256(tmp_path / "model.safetensors", tmp_path) == "f" * 64


def gated():
    response = httpx.Response(403, request=httpx.Request("GET", "http://localhost"))
    return GatedRepoError("403 Client Error", response=response, server_message="You are not on the list.")


@pytest.mark.parametrize(
    ("error", "words"),
    [
        (gated(), "not on the list. Accept its licence"),
        (RuntimeError("reset"), "command again"),
        (OSError(), "OSError"),
    ],
)
def test_a_failed_download_gives_its_cause(error, words, monkeypatch):
    def download(*arguments, **options):
        raise error

    monkeypatch.setattr(hub, "snapshot_download", download)
    with pytest.raises(UserError, match=words):
        hub.model_folder(ModelSource("owner/name"))


def test_a_download_that_would_not_fit_names_hf_home(monkeypatch):
    files = [types.SimpleNamespace(file_size=2**60, will_download=True)]
    monkeypatch.setattr(hub, "snapshot_download", lambda *arguments, dry_run, **options: files)
    with pytest.raises(UserError, match="Set HF_HOME"):
        hub._fetch("owner/name", ("model.safetensors",), None)


def test_a_number_with_too_many_digits_names_its_line(prepare, tmp_path):
    (tmp_path / "rows.json").write_text('[\n{"text": "a"},\n{"text": ' + "7" * 5000 + "}]")
    with pytest.raises(UserError, match="line 3: a number has too many digits"):
        prepare(tmp_path / "rows.json")
