"""Writes a result for another program. It then checks how much of the tuning the files have kept."""

import re
import shlex
import shutil
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout
from huggingface_hub import HfApi

from common.checkpoint.resume import Checkpoint
from common.checks import require_accepted
from common.console import say
from common.errors import UserError
from common.files import staged, staging_path, write_file
from common.flags import DTYPES
from common.hub import commit_of, model_fingerprint
from common.run.finish import outcome, write_kept
from common.run.metrics import read_metrics
from common.run.model_card import describe_result, public_name
from common.run.record import MODEL
from common.run.result import final_step, record_of
from fast_lm.export import gguf
from fast_lm.export.adapter import save_adapter
from fast_lm.export.draft import save_draft
from fast_lm.export.merged import save_model
from fast_lm.export.ollama import modelfile
from fast_lm.export.opening import Result, open_result
from fast_lm.export.result import beyond_adapter, save_tokenizer_of
from fast_lm.export.verify import check_export
from fast_lm.export.vllm import save_vllm_adapter, serving_command
from fast_lm.model.probe import copy_probe
from fast_lm.model.trained_modules import TrainedModules
from llm_recipes.chat import opening_of

ADAPTERS = ("peft", "vllm", "sglang")


def write_weights(folder: Path, result: Result, layout: str, dtype: str | None, onto_quantized: bool) -> float | None:
    """Writes a model, an adapter or a draft. Returns the share of the update that it holds, if that is known."""
    flags, tensors, share = result.flags, result.layers.tensors, None
    if result.is_draft:
        if layout != "merged" or result.step is None:
            raise UserError(
                "A draft has one format, that of final/. To export a checkpoint in it, use --format merged."
            )
        save_draft(folder, Checkpoint(result.folder), result.record["identity"]["draft"], DTYPES[dtype or "bf16"])
    elif layout == "merged":
        merge = result.merge(onto_quantized)
        share = save_model(folder, merge, DTYPES[dtype] if dtype else None)
        if not (result.layers.quantization or merge.weights.quantization) and result.is_on_own_base:
            copy_probe(result.folder, folder, dtype or "bf16")
    elif result.needs_peft:
        raise UserError(
            f"{result.folder} is no plain LoRA adapter. Use it as it is, or export it with --format merged."
        )
    elif not (tensors and result.layers.loras):
        raise UserError(f"{result.folder} holds a full model and no adapter. Export it with --format merged or gguf.")
    elif name := beyond_adapter(model := result.skeleton(), tensors, result.tokenizer):
        raise UserError(f"No adapter format holds {name} beside its adapters. Use --format merged.")
    else:
        if layout == "peft":
            save_adapter(folder, tensors, model, flags)
        else:
            save_vllm_adapter(folder, tensors, model, flags, for_sglang=layout == "sglang")
        say("The adapter is in fp32, and holds 100% of the update.")
        if result.is_on_own_base:
            copy_probe(result.folder, folder)
    save_tokenizer_of(folder, tensors, result.tokenizer, flags)
    if result.step is not None:
        write_kept(folder, Checkpoint(result.folder))
    elif (result.folder / "state").is_dir():
        shutil.copytree(result.folder / "state", folder / "state")
    return share


def write_checked(folder: Path, result: Result, layout: str, dtype: str | None, onto_quantized: bool) -> None:
    """Writes the weights with their description, and stops if they have lost too much of the tuning."""
    share = write_weights(folder, result, layout, dtype, onto_quantized)
    describe(folder, result)
    if result.is_draft:
        return
    fix = "Export floats with --dtype bf16, or an adapter with --format peft."
    if result.layers.quantization and not onto_quantized:
        fix = "The run trained on a quantised base. Merge onto that: --format merged --onto_quantized."
    require_accepted(check_export(result, folder, share, fix), result.flags.accept)


def describe(folder: Path, result: Result) -> None:
    """Writes the model card and what `chat` and `eval` need to know."""
    flags, record = result.flags, result.record
    settings = record.get("settings", {"model": flags.model})
    record = record | {"settings": settings, "id": None}
    if result.layers.tensors or result.needs_peft:  # on the base as it is now, which --model may have named
        fingerprint, commit = model_fingerprint(flags.base, flags.cache), commit_of(flags.base)
        record["identity"] = record.get("identity", {}) | {MODEL: fingerprint}
        record["layers"] = TrainedModules(quantization=result.layers.quantization).as_json()
        record["model_commit"] = commit
        record["model_folder"] = None if commit else str(Path(flags.model).expanduser().resolve())
        if not commit and not result.is_draft:
            name = public_name(settings["model"])
            say(f"The base model is a local folder, which the export calls {name}. Elsewhere, name it yourself.")
    describe_result(folder, record, flags, outcome_of(result))


def outcome_of(result: Result) -> str:
    """Says what the training of these very weights has gained."""
    if "outcome" in result.record:
        return str(result.record["outcome"])
    run_folder = result.folder.resolve().parent
    if result.folder.name.startswith("weights-") and "outcome" in (final := record_of(run_folder / "final")):
        return str(final["outcome"])
    lines = read_metrics(run_folder) if result.is_in_run else []
    if not lines:
        return f"exported from `{public_name(str(result.folder))}`."
    set_aside = re.fullmatch(r"final-(\d+)_*", result.folder.name)
    return outcome(
        lines, result.step or (int(set_aside[1]) if set_aside else final_step(run_folder) or lines[-1]["step"])
    )


@contextmanager
def _writing(target: Path) -> Iterator[Path]:
    """Yields a folder to fill, whose files then become those of `target`. That must be new or empty."""
    fix = "Name another folder with --output_dir (OUT= in make)."
    # A folder that exists may be a mount point, which has a disk of its own and cannot be replaced.
    place = target / ".export" if target.is_dir() else target
    place.parent.mkdir(parents=True, exist_ok=True)
    lock = place.with_name(f".{place.name}.lock")
    try:
        with FileLock(lock, timeout=0):
            try:
                leftovers = {lock, staging_path(place), target / "lost+found"}
                if target.is_file() or (target.exists() and set(target.iterdir()) - leftovers):
                    raise UserError(f"{target} exists and is not empty. {fix}")
                with staged(place) as staging:
                    yield staging
                if place != target:
                    for path in sorted(place.iterdir(), key=lambda path: path.name.endswith("config.json")):
                        path.rename(target / path.name)
                    place.rmdir()
            finally:
                lock.unlink(missing_ok=True)
    except Timeout:
        raise UserError(f"Another export is writing {target}. {fix}") from None


def export(
    result: Result,
    target: Path,
    layout: str,
    dtype: str | None,
    onto_quantized: bool = False,
    quantize: str | None = None,
    llama_cpp: str | None = None,
) -> None:
    """Writes the folder, which gets its files only when they are complete."""
    if layout != "gguf" and (quantize or llama_cpp):
        raise UserError("--quantize and --llama_cpp are for --format gguf. Remove them.")
    if layout in ADAPTERS and (dtype not in (None, "fp32") or onto_quantized):
        raise UserError("An adapter is always written in fp32, and not merged. Remove --dtype and --onto_quantized.")
    if layout == "gguf":
        gguf.find_program(gguf.CONVERTER, llama_cpp)
    if quantize:
        gguf.find_program(gguf.QUANTIZER, llama_cpp)
    with _writing(target) as staging:
        if layout == "gguf":
            (merged := staging / target.name).mkdir()  # the converter names the model after it
            write_checked(merged, result, "merged", dtype or "bf16", onto_quantized)
            (merged / "README.md").unlink()  # the converter would copy from it
            name = gguf.write_gguf(staging, merged, dtype or "bf16", quantize, llama_cpp)
            shutil.rmtree(merged)
            if text := modelfile(name, result.tokenizer, result.stops, opening_of(result)):
                write_file(staging / "Modelfile", text.encode())
            describe(staging, result)
        else:
            write_checked(staging, result, layout, dtype, onto_quantized)
    say(f"Wrote {target}")
    if layout in ("vllm", "sglang"):
        say(f"Serve it: {serving_command(target, result.flags, layout)}")
    elif layout == "peft" and result.flags.rope_scaling:
        say(f"An adapter cannot hold RoPE scaling. Give it to the base when you load that: {result.flags.rope_scaling}")


def push_to_hub(folder: Path, repo: str, public: bool) -> None:
    hub = HfApi()
    again = f"The export is complete; upload it with: hf upload {shlex.quote(repo)} {shlex.quote(str(folder))}"
    try:
        repo = hub.create_repo(repo, private=not public, exist_ok=True).repo_id
        is_open = not (public or hub.repo_info(repo).private)
        if not is_open:
            hub.upload_folder(repo_id=repo, folder_path=folder, commit_message="Upload from llm-recipes")
    except Exception as error:  # the hub client has no common base for its errors
        cause = str(error).strip().splitlines()[0][:200]
        raise UserError(f"The upload has failed ({cause}). Check `hf auth login`. {again} --private") from None
    if is_open:
        raise UserError(f"{repo} exists and is public, so nothing was uploaded without --public. {again}")
    say(f"Uploaded it to {repo}")


def open_exactly(arguments: Namespace) -> Result:
    """Opens the result in the most exact form that it has."""
    given = {name: getattr(arguments, name) for name in ("model", "trust_remote_code", "accept")}
    return open_result(arguments.path, exact=True, **given)


def run(arguments: Namespace) -> None:
    result = open_exactly(arguments)
    target = Path(arguments.output_dir).expanduser().resolve()
    if arguments.public and not arguments.push_to_hub:
        raise UserError("--public is for --push_to_hub. Remove it.")
    options = {name: getattr(arguments, name) for name in ("onto_quantized", "quantize", "llama_cpp")}
    export(result, target, arguments.format, arguments.dtype, **options)
    if arguments.push_to_hub:
        push_to_hub(target, arguments.push_to_hub, arguments.public)
