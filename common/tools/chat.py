"""Talks to a run's result in the template that it was trained with. Each line of input is one message."""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

import torch
from transformers import GenerationConfig, PreTrainedModel, TextStreamer

from common import ranks
from common.data.tokenizer import adds_bos, open_tokenizer
from common.entry import clear_errors
from common.errors import BadRow, UserError
from common.export.adapter import Adapter
from common.files import read_json
from common.flags import Flags
from common.masking.chat import Chat, Message
from common.masking.template import Template
from common.model.build import empty_model
from common.model.load import load_weights
from common.model.precision import set_precision
from common.run.folder import finished_run
from common.weights.hub import pin_revision
from common.weights.reader import Weights


def load(flags: Flags, adapter_folder: Path | None = None) -> PreTrainedModel:
    """Loads a model unquantised, with any adapter merged in."""
    model = empty_model(flags).requires_grad_(False).eval()
    set_precision(model, flags.compute_dtype)
    load_weights(model, flags)
    if adapter_folder:
        adapter, head = Adapter(adapter_folder, Weights(flags)), model.get_output_embeddings()
        head.weight = torch.nn.Parameter(head.weight.clone(), requires_grad=False)  # its adapter is not the embedding's
        for name, tensor in model.state_dict().items():
            for expert, matrix in (
                enumerate(tensor) if tensor.dim() == 3 and adapter.factors(name) else [(None, tensor)]
            ):
                matrix.copy_(adapter.update(name, expert, matrix.cpu(), as_stored=False))
    return model


def load_models(final: Path, settings: dict[str, Any], with_base: bool) -> dict[str, Any]:
    """Loads the run's result, and perhaps its base, under the names that their answers get."""
    base = Flags(model=settings["model"], trust_remote_code=settings["trust_remote_code"])
    if (final / "adapter_config.json").exists():
        base.model = read_json(final / "adapter_config.json")["base_model_name_or_path"]
        models = {"tuned": load(base, final)}
    elif "draft_vocab_size" in read_json(final / "config.json"):
        print("A draft changes only its target's speed, so this is the target. To see the speed, use --measure.")
        return {"target": load(base)}
    else:
        models = {"tuned": load(Flags(model=str(final), trust_remote_code=base.trust_remote_code))}
    return models | ({"base": load(base)} if with_base else {})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", help="a run folder, or its final/")
    parser.add_argument("--base", action="store_true", help="show the base model's answer too")
    parser.add_argument("--max_new_tokens", type=int, default=256)
    parser.add_argument("--temperature", type=float, default=0.0, help="0 is greedy")
    arguments = parser.parse_args()
    folder, record = finished_run(arguments.run)
    settings, final = record["settings"], folder / "final"
    pin_revision(settings["model"], record.get("model_commit"))
    tokenizer = open_tokenizer(final, settings["trust_remote_code"])
    models = load_models(final, settings, arguments.base)
    stops = read_json(final / "generation_config.json")["eos_token_id"]
    stops = stops if isinstance(stops, list) else [stops]
    sampling = (
        {"do_sample": True, "temperature": arguments.temperature} if arguments.temperature else {"do_sample": False}
    )
    generation = GenerationConfig(
        max_new_tokens=arguments.max_new_tokens, eos_token_id=stops, pad_token_id=stops[0], **sampling
    )
    template = Template(tokenizer) if record["trained_on_chats"] else None
    opening = [Message("system", settings["system_prompt"])] if settings["system_prompt"] else []
    options = json.loads(settings.get("chat_template_kwargs") or "{}")
    histories = {name: list(opening) for name in models}
    print(
        "Type a message; Ctrl-D ends."
        if template
        else "This run saw plain text, so it continues what you type; Ctrl-D ends."
    )
    while True:
        print("you> " * sys.stdin.isatty(), end="", flush=True)
        if not (line := sys.stdin.readline()):
            return
        for name, model in models.items() if line.strip() else ():
            histories[name].append(Message("user", line.strip()))
            try:
                text = (
                    template.render(Chat(histories[name], None, options), prompt=True)
                    if template
                    else line.rstrip("\n")
                )
            except BadRow as error:
                raise UserError(f"This chat cannot go on: {error}. Start a new one.") from None
            prompt = [tokenizer.bos_token_id] * (not template and adds_bos(tokenizer)) + tokenizer.encode(
                text, add_special_tokens=False
            )
            print(f"{name}> ", end="", flush=True)
            streamer = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
            ids = torch.tensor([prompt], device=ranks.device())
            answer = model.generate(
                ids, attention_mask=torch.ones_like(ids), generation_config=generation, streamer=streamer
            )[0, len(prompt) :]
            histories[name].append(Message("assistant", tokenizer.decode(answer, skip_special_tokens=True)))
            if int(answer[-1]) not in stops:
                print(f"(cut at --max_new_tokens {arguments.max_new_tokens})")


if __name__ == "__main__":
    with clear_errors():
        main()
