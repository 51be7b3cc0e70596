"""A recipe's way in and out: parse the flags, calm the libraries, turn failures into one clear message."""

import atexit
import errno
import functools
import gc
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
import transformers

from common import cleanup, ranks, stop, workarounds
from common.console import outlive_the_output
from common.errors import UserError, is_out_of_memory
from common.parser import ConfigT, parse

OUT_OF_MEMORY = (
    "Out of memory. Lower --micro_batch_size, --micro_batch_tokens or --max_length, turn on --gradient_checkpointing, "
    "or spread the model over more ranks; --dry_run shows the plan. The same command then resumes from the last "
    "checkpoint."
)
DISK_FULL = (
    "The disk is full ({error}). Existing checkpoints are intact. Free some space, lower --keep_checkpoints, or move "
    "--output_dir, --cache_dir or HF_HOME; the same command then resumes from the last checkpoint."
)
TOOL_OUT_OF_MEMORY = "Out of memory. Free some, or use a smaller --dtype, or in eval a lower --micro_batch_size."
TOOL_DISK_FULL = "The disk is full ({error}). Free some space, or write to another disk, and run the command again."


def start(main: Callable[[ConfigT], None], config_type: type[ConfigT], engine_flags: type | None = None) -> None:
    """Parses the command line into a `config_type` and runs `main` with it. See `parse` for `engine_flags`."""
    with clear_errors():
        stop.follow_launcher()
        cleanup.leave_to_exit()
        config = parse(config_type, sys.argv[1:], engine_flags)
        main(config)
        if dist.is_initialized():
            dist.destroy_process_group()
        workarounds.let_other_nodes_leave_first()


def entry_point(main: Callable[[ConfigT], None]) -> Callable[[ConfigT], None]:
    """Decorates a recipe's `main`, so that Python can call it any number of times. It works on a checked copy of the
    config, and leaves the environment, the signal handlers and the run folder's lock as it found them."""

    @functools.wraps(main)
    def run(config: ConfigT) -> None:
        environment = dict(os.environ)
        try:
            with cleanup.scope():
                _prepare_environment()
                main(config.rebuilt())
        finally:
            for name in os.environ.keys() - environment.keys():
                del os.environ[name]
            os.environ.update(environment)

    return run


@contextmanager
def clear_errors(trains: bool = True) -> Iterator[None]:
    """Prepares the process, and turns a user's mistake, a full disk or a lack of memory into one message."""
    try:
        _prepare_process()
        yield
    except UserError as error:
        stop.fail(str(error))
    except KeyboardInterrupt:
        sys.exit(130)
    except Exception as error:
        # torch, safetensors and pyarrow each wrap these in a type of their own, so the text decides.
        text = str(error)
        if isinstance(error, torch.OutOfMemoryError) or is_out_of_memory(error):
            stop.fail(OUT_OF_MEMORY if trains else TOOL_OUT_OF_MEMORY)
        if any(os.strerror(code) in text for code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)):
            stop.fail((DISK_FULL if trains else TOOL_DISK_FULL).format(error=text))
        if isinstance(error, OSError) and error.errno in (errno.EACCES, errno.EROFS, errno.ENOTDIR):
            other_place = ", or choose another --output_dir or --cache_dir" if trains else ""
            stop.fail(f"{text}. Check that path{other_place}.")
        if isinstance(error, OSError) and error.errno in (errno.ESTALE, errno.EIO):
            stop.fail(f"{text}. Check the file system, and run the same command again.")
        raise


def _prepare_environment() -> None:
    workarounds.avoid_cudnn_attention()
    # Every micro-batch has new shapes, which would fragment fixed segments. Under WSL2, some GPUs lack the other kind.
    if "PYTORCH_ALLOC_CONF" not in os.environ and "microsoft" not in os.uname().release.lower():
        os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    os.environ.setdefault("DS_ACCELERATOR", "cuda" if ranks.on_gpu() else "cpu")
    path = os.environ.setdefault("RECIPES_USER_PATH", os.environ.get("PATH", os.defpath))
    # DeepSpeed compiles with the ninja beside this interpreter, whether or not the environment is activated.
    os.environ["PATH"] = os.pathsep.join([os.environ.get("PATH", path), os.path.dirname(sys.executable)])


def _prepare_process() -> None:
    outlive_the_output()
    _prepare_environment()
    atexit.register(workarounds.wait_for_gloo_threads)
    gc.freeze()  # spares every later collection a walk over the imported libraries
    if not os.environ.get("VERBOSE"):
        workarounds.silence_known_noise()
        if not sys.stderr.isatty():
            transformers.logging.disable_progress_bar()
