"""Scores a result on a file: its loss, and the share of its greedy answers that are exactly right."""

import re
from argparse import Namespace
from pathlib import Path
from typing import Any

from common.console import Progress, say
from common.data.batches import Limits
from common.data.prepare import held_out_rows
from common.data.sources import find_source
from common.data.tokenizer import adds_bos
from common.errors import UserError
from common.files import check_output, write_json
from common.hub import model_folder
from common.run.evaluate import held_out_loss
from fast_lm.export.opening import Result, open_result
from fast_lm.inference.samples import Question, answer_rows, exact_match
from fast_lm.inference.server import Server

FLAGS = """model dtype trust_remote_code prompt_field response_field text_field system_prompt encoding max_samples
    max_length micro_batch_size""".split()


def ask_server(result: Result, data: str, url: str) -> list[dict[str, Any]]:
    """Returns the samples of a server that holds an export of the result."""
    tokenizer, server, samples = result.tokenizer, Server(url, "--url"), []
    rows = held_out_rows(data, result.flags, tokenizer)
    with Progress("answering", len(rows), "prompts") as progress:
        for question in (Question.of(row, result.stops) for row in rows):
            prompt = tokenizer.decode(
                question.prompt[adds_bos(tokenizer) and question.prompt[0] == tokenizer.bos_token_id :]
            )
            samples.append(question.judge(*server.complete(prompt, question.limit), tokenizer))
            progress.advance()
    return samples


def _holds_scores(path: Path) -> bool:
    if path.suffix != ".json" or not path.is_file():
        return False
    with path.open("rb") as file:
        return bool(re.match(rb'\{\s*"loss": [^,]*,\s*"exact_match"', file.read(100)))


def run(arguments: Namespace) -> None:
    result = open_result(arguments.path, **{name: getattr(arguments, name) for name in FLAGS})
    if result.is_draft:
        raise UserError(
            f"{arguments.path} is a draft, whose score is its acceptance length. Use eagle_draft's --measure."
        )
    if arguments.url and arguments.base:
        raise UserError("A server holds one model. Remove --base or --url.")
    if arguments.output:
        inputs = [*find_source(arguments.data, held_out=True).files, *result.folder.glob("*")]
        inputs += [result.folder.parent / "run.json", *model_folder(result.flags.model).glob("*")]
        check_output(Path(arguments.output), [path for path in inputs if not _holds_scores(path)])
    scores: dict[str, dict[str, Any]] = {}
    if arguments.url:
        scores["tuned"] = {"loss": None, "samples": ask_server(result, arguments.data, arguments.url)}
    else:
        rows, limits = held_out_rows(arguments.data, result.flags, result.tokenizer), Limits(arguments.micro_batch_size)
        for name, (model, tokenizer, flags, active) in result.load(arguments.base, not arguments.unquantized).items():
            if len(tokenizer) != len(result.tokenizer):
                say("The base model spells the new tokens in pieces, so the two losses are of different tokens.")
                rows = held_out_rows(arguments.data, flags, tokenizer)
            model.family.admit_rows(max(map(len, rows)))
            with active():
                loss = held_out_loss(model, rows, limits)
                scores[name] = {"loss": loss, "samples": answer_rows(model, rows, tokenizer, result.stops, limits)}
    for name, score in scores.items():
        samples, text = score["samples"], "" if score["loss"] is None else f"loss {score['loss']:.4f}, "
        scores[name] = {
            "loss": score["loss"],
            "exact_match": (share := exact_match(samples)),
            "rows": len(samples),
        } | score
        say(f"{name:<5}  {text}exact_match {share:.3f} ({round(share * len(samples))} of {len(samples)})")
    if arguments.output:
        write_json(Path(arguments.output), scores.pop("tuned") | scores)
        say(f"The scores and the answers are in {arguments.output}")
