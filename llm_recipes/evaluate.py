"""Scores a result on a file: its loss, and how good its greedy answers are."""

import copy
import re
from argparse import Namespace
from pathlib import Path
from typing import Any

import numpy as np
from transformers import PreTrainedTokenizerFast

from common.console import Progress, quiet, say, warn
from common.data.batches import Limits
from common.data.prepare import held_out_rows
from common.data.rows import Rows
from common.data.sources import find_source
from common.data.tokenizer import adds_bos
from common.errors import ScoreError, UserError
from common.files import check_output, write_json
from common.flags import Flags
from common.hub import model_folder
from common.run.evaluate import held_out_metrics
from fast_lm.export.opening import Result, open_result
from fast_lm.inference.samples import SCORED_TOKENS, Question, answer_rows, exact_match
from fast_lm.inference.scores import Sample, Scorer, score_interval, student_interval
from fast_lm.inference.server import Server

FLAGS = """model accept dtype trust_remote_code prompt_field response_field messages_field text_field system_prompt encoding
    max_samples max_length micro_batch_size eval_split data_revision""".split()


def served_samples(server: Server, result: Result, rows: Rows, max_new_tokens: int | None) -> list[Sample]:
    """Returns the samples of a server that holds an export of the result."""
    tokenizer, samples = result.tokenizer, []
    with Progress("answering", len(rows), "prompts") as progress:
        for question in (Question.of(row, result.stops, max_new_tokens) for row in rows):
            has_bos = adds_bos(tokenizer) and question.prompt[0] == tokenizer.bos_token_id  # the server adds it again
            answer, is_cut = server.complete(tokenizer.decode(question.prompt[has_bos:]), question.limit)
            for stop in result.stops:
                answer = answer.removesuffix(tokenizer.decode([stop]))
            samples.append(question.judge(answer, is_cut, tokenizer))
            progress.advance()
    return samples


def rows_of(arguments: Namespace, flags: Flags, tokenizer: PreTrainedTokenizerFast) -> tuple[Rows, Rows]:
    """Returns the rows for the loss, and those whose last answers are scored."""
    rows = held_out_rows(arguments.data, flags, tokenizer)
    if arguments.score == "none":
        return rows, rows
    asking = copy.copy(flags)  # for each answer after the prompt that inference sends
    asking.train_on, asking.max_samples = "each" if arguments.turns == "all" else None, None
    with quiet():
        turns = held_out_rows(arguments.data, asking, tokenizer)
    origins = {row.origin for row in rows}
    asked = {}
    for number, row in enumerate(turns):
        if row.origin in origins:  # a chat's later row takes the place of its earlier one, unless all turns count
            asked[row.origin if arguments.turns == "last" and row.has_prompt else number] = number
    return rows, Rows(turns.partitions, np.array(sorted(asked.values()), dtype=np.int64))


def evaluate(arguments: Namespace, result: Result) -> dict[str, dict[str, Any]]:
    """Returns the loss and the samples of the `tuned` model, and perhaps of its `base`."""
    limit = arguments.max_new_tokens or (None if arguments.score == "exact" else SCORED_TOKENS)
    rows, asked = rows_of(arguments, result.flags, result.tokenizer)
    if arguments.url:
        server = Server(arguments.url, "--url")
        server.choose_model(arguments.served_model)
        return {"tuned": {"loss": None, "samples": served_samples(server, result, asked, limit)}}
    found, limits = {}, Limits(arguments.micro_batch_size)
    for name, (model, tokenizer, flags, active) in result.load(arguments.base, not arguments.unquantized).items():
        if len(tokenizer) != len(result.tokenizer):
            say("The base model spells the new tokens in pieces, so the two losses are of different tokens.")
            rows, asked = rows_of(arguments, flags, tokenizer)
        model.family.admit_rows(max(map(len, rows)))
        with active():
            found[name] = {"loss": held_out_metrics(model, rows, limits)["eval/loss"], "samples": []}
            if arguments.score != "none":
                found[name]["samples"] = answer_rows(model, asked, tokenizer, result.stops, limits, limit)
    return found


def _shown(value: float, interval: list[float] | None) -> str:
    return f"{value:.3f}" + (f" (95%: {interval[0]:.3f} to {interval[1]:.3f})" if interval else "")


def summarise(name: str, loss: float | None, samples: list[Sample], scorer: Scorer | None) -> dict[str, Any]:
    """Prints one model's figures, and returns them."""
    text = "" if loss is None else f"loss {loss:.4f}"
    if not scorer:
        say(f"{name:<5}  {text}")
        return {"loss": loss, "exact_match": None, "score": None, "score_interval": None, "samples": []}
    share, score = exact_match(samples), scorer(samples)
    interval = score_interval([sample["score"] for sample in samples], [sample["origin"] for sample in samples])
    if text:
        text += ", "
    text += f"exact_match {share:.3f} ({round(share * len(samples))} of {len(samples)})"
    say(f"{name:<5}  {text}, score {_shown(score, interval)}")
    if with_calls := [sample["score"] for sample in samples if sample.get("expected_calls")]:
        say(f"       {sum(with_calls):.0f} of the {len(with_calls)} turns that should call a tool are right")
    if cut := sum(sample["cut"] for sample in samples):
        say(f"       {cut} answers reached the limit, and are scored as far as they came; see --max_new_tokens")
    figures = {"loss": loss, "exact_match": share, "rows": len(samples), "score": score, "score_interval": interval}
    return figures | {"samples": samples}


def paired_difference(tuned: list[Sample], base: list[Sample]) -> dict[str, Any]:
    origins = [sample["origin"] for sample in tuned]
    if origins != [sample["origin"] for sample in base]:
        warn("--max_length leaves the two models other rows, so their scores cannot be paired. Raise it.")
        return {}
    differences = [own["score"] - other["score"] for own, other in zip(tuned, base, strict=True)]
    mean, interval = sum(differences) / len(differences), student_interval(differences, origins)
    say(f"tuned - base: {_shown(mean, interval)}")
    return {"score_difference": mean, "score_difference_interval": interval}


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
    if arguments.score == "none" if arguments.url else arguments.served_model:
        raise UserError("--served_model needs --url, and a server gives no loss for --score none. Remove that flag.")
    if arguments.max_new_tokens is not None and arguments.max_new_tokens < 1:
        raise UserError("--max_new_tokens must be above 0.")
    if arguments.output:
        inputs = [*find_source(arguments.data, True, result.flags).files, *result.folder.glob("*")]
        inputs += [result.folder.parent / "run.json", *model_folder(result.flags.base).glob("*")]
        inputs.append(Path(arguments.score.rpartition(":")[0]))
        check_output(Path(arguments.output), [path for path in inputs if not _holds_scores(path)])
    data = [(arguments.data, True)]
    scorer = None if arguments.score == "none" else Scorer(arguments.score, result.flags, result.tokenizer, data)
    answered = evaluate(arguments, result)
    try:
        scores = {name: summarise(name, **own, scorer=scorer) for name, own in answered.items()}
    except ScoreError as error:
        if not arguments.output:
            raise
        unscored = {name: {"loss": own["loss"], "exact_match": None} | own for name, own in answered.items()}
        write_json(Path(arguments.output), unscored.pop("tuned") | unscored)
        raise UserError(f"{error}\nThe answers are in {arguments.output}") from None
    if scorer and "base" in scores:
        scores["tuned"] |= paired_difference(scores["tuned"]["samples"], scores["base"]["samples"])
    if arguments.output:
        write_json(Path(arguments.output), scores.pop("tuned") | scores)
        say(f"The scores and the answers are in {arguments.output}")
