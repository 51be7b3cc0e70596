import time

from common import workarounds
from common.engines.ds_config import DeepSpeedSetup
from common.flags import Flags


def test_a_kill_while_deepspeed_compiles_does_not_block_the_next_start(tmp_path, monkeypatch):
    from torch.utils.file_baton import FileBaton

    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path))
    dead, live = (tmp_path / name / "lock" for name in ("dead", "live"))
    dead.parent.mkdir(), live.parent.mkdir(), dead.touch()
    builder = FileBaton(str(live))
    assert builder.try_acquire()
    DeepSpeedSetup(Flags(), "zero2.json")
    assert live.exists() and not dead.exists()
    builder.release()


def test_a_build_lock_that_changes_hands_is_left_alone(tmp_path, monkeypatch):

    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path))
    lock = tmp_path / "op" / "lock"
    lock.parent.mkdir(), lock.touch()

    def between_two_owners(path):
        time.sleep(0.05)
        path.unlink(), path.touch()
        return False

    monkeypatch.setattr(workarounds, "_is_open", between_two_owners)
    DeepSpeedSetup(Flags(), "zero2.json")
    assert lock.exists()
