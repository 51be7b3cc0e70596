import gc
import os
import sys
from pathlib import Path

import pytest

pytest.register_assert_rewrite("tests.reference", "tests.resumable", "tests.releases.stored_runs")


def pytest_configure(config):
    os.environ.update(OMP_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false", WANDB_MODE="offline")
    if config.getoption("markexpr") != "gpu" or os.environ.get("DEVICE") == "cpu":
        os.environ.update(DEVICE="cpu", DS_ACCELERATOR="cpu", CUDA_VISIBLE_DEVICES="")
    # Downloads and compiled ops are worth sharing with the user's own runs; token caches are not.
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    os.environ.setdefault("HF_HOME", str(cache / "huggingface"))
    os.environ.setdefault("TORCH_EXTENSIONS_DIR", str(cache / "torch_extensions" / "llm-recipes-tests"))
    os.environ["PYTHON"] = sys.executable
    os.environ["PYTHONPATH"] = os.pathsep.join([str(config.rootpath), *filter(None, [os.environ.get("PYTHONPATH")])])
    for name in ("MAKEFLAGS", "MAKELEVEL", "ARGS", "MODEL", "DATA", "OUT", "GPUS", "NODES"):
        os.environ.pop(name, None)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent.name in ("unit",):
            item.add_marker("quick")


def pytest_collection_finish():
    gc.freeze()  # Trainer collects often, and would walk all the imported modules each time


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def shared():
    """The folder of public data and model configs."""
    folder = Path(os.environ.get("SHARED") or Path(__file__).parent.parent.parent / "shared")
    if not (folder / "data").is_dir():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"no public test data in {folder}; set SHARED")
    return folder.resolve()


@pytest.fixture(scope="session")
def model_of(tmp_path_factory):
    from tests.tiny import make_model

    made = {}

    def folder(family="llama", **changes):
        key = repr((family, changes))
        if key not in made:
            made[key] = make_model(tmp_path_factory.mktemp(family), family, **changes)
        return made[key]

    return folder


@pytest.fixture(scope="session")
def pairs(tmp_path_factory):
    """Flags for 10 rows to train on and 3 to evaluate. In steps of 4, an epoch's last step is short."""
    from tests.tiny import make_pairs, write_jsonl

    folder = tmp_path_factory.mktemp("pairs")
    return {
        "data": write_jsonl(folder / "train.jsonl", make_pairs(10)),
        "eval_data": write_jsonl(folder / "eval.jsonl", make_pairs(3, seed=1)),
        "global_batch_size": 4,
        "dtype": "fp32",
    }


@pytest.fixture
def prepare(model_of, tmp_path):
    """Reads data as a recipe does."""
    from common.data import load_tokenizer, prepare_data
    from common.flags import Flags

    def prepare(data, **flags):
        flags = Flags(
            **{"model": str(model_of()), "data": str(data), "eval_fraction": 0, "cache_dir": str(tmp_path / "cache")}
            | flags
        )
        return prepare_data(flags, load_tokenizer(flags))

    return prepare
