"""Writes a result for another program. An adapter is added in fp32 to the unquantised base, a tensor at a time."""

import shutil
from argparse import Namespace
from pathlib import Path
from typing import Any

from common.checkpoint.resume import Checkpoint
from common.console import say
from common.data.tokenizer import save_tokenizer
from common.errors import UserError
from common.files import publish, read_json, stage, write_file, write_json
from common.flags import DTYPES
from common.hub import commit_of, model_fingerprint
from common.run.finish import outcome
from common.run.metrics import read_metrics
from common.run.model_card import public_name, write_model_card
from common.run.result import EXPORT_RECORD
from fast_lm.export import gguf
from fast_lm.export.adapter import beyond_peft, save_adapter
from fast_lm.export.draft import save_draft
from fast_lm.export.merged import save_model
from fast_lm.export.opening import Result, open_result
from fast_lm.export.vllm import save_vllm_adapter
from fast_lm.model.layers import Layers
from llm_recipes.chat import opening_of


def write_weights(folder: Path, result: Result, layout: str, dtype: str) -> None:
    flags, tensors = result.flags, result.layers.tensors
    if result.is_draft:
        if layout != "merged" or result.step is None:
            raise UserError(
                "A draft has one format, that of final/. To export a checkpoint in it, use --format merged."
            )
        save_draft(folder, Checkpoint(result.folder), result.record["identity"]["draft"], DTYPES[dtype])
    elif layout == "merged":
        save_model(folder, tensors, result.skeleton(), flags, DTYPES[dtype])
    elif not (tensors and result.layers.loras):
        raise UserError(f"{result.folder} holds a whole model and no adapter. Export it with --format merged or gguf.")
    elif name := beyond_peft(model := result.skeleton()):
        raise UserError(f"{name} was trained beside its adapter, which no adapter format holds. Use --format merged.")
    else:
        (save_adapter if layout == "peft" else save_vllm_adapter)(folder, tensors, model, flags)
    save_tokenizer(folder, result.tokenizer, flags)


def describe(folder: Path, result: Result) -> None:
    """Writes the model card and what `chat` and `eval` need to know, and takes local paths out of the configs."""
    flags, record = result.flags, result.record
    settings = record.get("settings", {"model": flags.model})
    for path in folder.glob("*config.json"):
        config = read_json(path)
        names = {key: public_name(x) for key, x in config.items() if key.endswith("name_or_path") and x}
        if config | names != config:
            write_json(path, config | names)
    text = f"exported from `{public_name(str(result.folder))}`."
    if lines := read_metrics(run := result.folder.parent):
        text = outcome(
            lines,
            result.step or int((run / "completed").read_text() if (run / "completed").exists() else lines[-1]["step"]),
        )
    write_model_card(folder, record | {"settings": settings}, text)
    if result.is_draft or not (folder / "generation_config.json").exists():
        return
    use: dict[str, Any] = {name: getattr(flags, name) for name in flags.names_with("in_result")} | {
        "model": public_name(settings["model"])
    }
    facts = {
        "settings": use,
        "layer_rules": flags.found.layer_rules,
        "trained_on_chats": record.get("trained_on_chats", True),
    }
    if result.layers.tensors:
        fingerprint, layers = (
            model_fingerprint(flags.model, flags.cache),
            Layers(quantization=result.layers.quantization),
        )
        facts |= {
            "identity": {"model (fingerprint)": fingerprint},
            "model_commit": commit_of(flags.model),
            "layers": layers.as_json(),
        }
        if not commit_of(flags.model):
            (flags.cache / "bases").mkdir(parents=True, exist_ok=True)
            write_file(flags.cache / "bases" / fingerprint, str(Path(flags.model).expanduser().resolve()).encode())
            say(
                f"The base model is a local folder, which the export calls {use['model']}. Elsewhere, name it yourself."
            )
    write_json(folder / EXPORT_RECORD, facts)


def export(
    result: Result,
    target: Path,
    layout: str,
    dtype: str | None,
    quantize: str | None = None,
    llama_cpp: str | None = None,
) -> None:
    """Writes the folder, which gets its name only when it is whole."""
    if target.exists() and (target.is_file() or any(target.iterdir())):
        raise UserError(f"{target} exists and is not empty. Name another folder with --output_dir (OUT= in make).")
    if layout != "gguf" and (quantize or llama_cpp):
        raise UserError("--quantize and --llama_cpp are for --format gguf. Remove them.")
    if layout in ("peft", "vllm") and dtype not in (None, "fp32"):
        raise UserError("An adapter is always written in fp32. Remove --dtype.")
    for program in [gguf.CONVERTER] * (layout == "gguf") + [gguf.QUANTIZER] * bool(quantize):
        gguf.find_program(program, llama_cpp)
    staging = stage(target)
    try:
        if layout == "gguf":
            (merged := staging / target.name).mkdir()  # the converter names the model after it
            write_weights(merged, result, "merged", dtype or "bf16")
            name = gguf.write_gguf(staging, merged, dtype or "bf16", quantize, llama_cpp)
            shutil.rmtree(merged)
            write_file(
                staging / "Modelfile", gguf.modelfile(name, result.tokenizer, result.stops, opening_of(result)).encode()
            )
        else:
            write_weights(staging, result, layout, dtype or "bf16")
        describe(staging, result)
        publish(target)
    finally:
        shutil.rmtree(staging, ignore_errors=True)
    say(f"Wrote {target}")


def run(arguments: Namespace) -> None:
    result = open_result(
        arguments.path, exact=True, model=arguments.model, trust_remote_code=arguments.trust_remote_code
    )
    target = Path(arguments.output_dir).expanduser().resolve()
    export(result, target, arguments.format, arguments.dtype, arguments.quantize, arguments.llama_cpp)
