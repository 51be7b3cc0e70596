"""Scores a result on a file: its loss, and how good its greedy answers are."""

import copy
import re
from argparse import Namespace
from pathlib import Path
from typing import Any

import numpy as np
from transformers import PreTrainedTokenizerFast

from common.checks import Finding, require_accepted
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
from common.run.known_rows import TRAINED, trained_origins
from fast_lm.export.opening import Result, open_result
from fast_lm.inference.samples import Asker, answer_rows, exact_match
from fast_lm.inference.scores import Sample, Scorer, score_interval, student_interval
from fast_lm.inference.server import Server

FLAGS = """model accept dtype trust_remote_code prompt_field response_field messages_field text_field system_prompt
    encoding micro_batch_size eval_split data_revision""".split()


def served_samples(server: Server, asker: Asker, rows: Rows) -> list[Sample]:
    """Returns the samples of a server that holds an export of the result."""
    tokenizer, samples = asker.tokenizer, []
    with Progress("answering", len(rows), "prompts") as progress:
        for question in map(asker.question, rows):
            has_bos = adds_bos(tokenizer) and question.prompt[0] == tokenizer.bos_token_id  # the server adds it again
            answer, is_cut = server.complete(tokenizer.decode(question.prompt[has_bos:]), question.limit)
            for stop in asker.stops:
                answer = answer.removesuffix(tokenizer.decode([stop]))
            samples.append(asker.judge(question, answer, is_cut))
            progress.advance()
    return samples


def origins_to_leave_out(arguments: Namespace, result: Result) -> set[str]:
    """Returns the origins of the rows that the run has trained on. They are read as the run read its own."""
    folder = result.run_folder
    if not (folder and (folder / TRAINED).exists()):
        say("This result has no list of its training rows, so they cannot be left out.")
        return set()
    as_in_run = copy.copy(result.flags)
    as_in_run.system_prompt = result.record["settings"].get("system_prompt")
    with quiet():
        try:
            return trained_origins(folder, held_out_rows(arguments.data, as_in_run, result.tokenizer))
        except UserError:  # the run's --max_length may leave no row; any other mistake shows when they are read whole
            return set()


def rows_of(
    arguments: Namespace, flags: Flags, tokenizer: PreTrainedTokenizerFast, trained: set[str]
) -> tuple[Rows, Rows]:
    """Returns the rows for the loss, and those whose last answers are scored. No chat is cut."""
    whole = {"keeps_long": True, "max_length": arguments.max_length or flags.max_length or flags.window_length}
    rows = held_out_rows(arguments.data, flags, tokenizer, **whole)
    is_new = np.array([row.origin not in trained for row in rows])
    if not is_new.any():
        message = f"The run has trained on all {len(rows):,} rows of {arguments.data}. Give other --data."
        require_accepted([Finding("held_out_leak", message)], flags.accept)
    elif not is_new.all():
        say(f"Left out {(~is_new).sum():,} of {len(rows):,} rows, which the run has trained on.")
        rows = Rows(rows.partitions, rows.numbers()[is_new])
    rows = rows.sample(arguments.max_samples, flags.seed)
    if arguments.score == "none":
        return rows, rows

    with quiet():  # each answer behind the prompt that inference sends
        mode = "each" if arguments.turns == "all" else None
        turns = held_out_rows(arguments.data, flags, tokenizer, **whole, train_on=mode, asks=True)
    origins = {row.origin for row in rows}
    asked = {}
    for number, row in enumerate(turns):
        if row.origin in origins:  # a chat's later row takes the place of its earlier one, unless all turns count
            asked[row.origin if arguments.turns == "last" and row.has_prompt else number] = number
    return rows, Rows(turns.partitions, np.array(sorted(asked.values()), dtype=np.int64))


def evaluate(arguments: Namespace, result: Result) -> dict[str, dict[str, Any]]:
    """Returns the loss and the samples of the `tuned` model, and perhaps of its `base`."""

    def asker_with(tokenizer: PreTrainedTokenizerFast) -> Asker:
        return Asker(tokenizer, result.stops, result.flags, arguments.score, arguments.max_new_tokens)

    trained = origins_to_leave_out(arguments, result)
    rows, asked = rows_of(arguments, result.flags, result.tokenizer, trained)
    if arguments.url:
        server = Server(arguments.url, "--url")
        server.choose_model(arguments.served_model)
        return {"tuned": {"loss": None, "samples": served_samples(server, asker_with(result.tokenizer), asked)}}
    found, limits = {}, Limits(arguments.micro_batch_size)
    for name, (model, tokenizer, flags, active) in result.load(arguments.base, not arguments.unquantized).items():
        if len(tokenizer) != len(result.tokenizer):
            say("The base model spells the new tokens in pieces, so the two losses are of different tokens.")
            rows, asked = rows_of(arguments, flags, tokenizer, trained)
        model.family.admit_rows(max(map(len, rows)))
        with active():
            found[name] = {"loss": held_out_metrics(model, rows, limits)["eval/loss"], "samples": []}
            if arguments.score != "none":
                found[name]["samples"] = answer_rows(model, asked, asker_with(tokenizer), limits)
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
    if thinking := sum(sample.get("unfinished_thought", False) for sample in samples):
        say(f"       {thinking} thoughts never ended, and count as wrong")
    figures = {"loss": loss, "exact_match": share, "rows": len(samples), "score": score, "score_interval": interval}
    return figures | {"samples": samples}


def paired_difference(tuned: list[Sample], base: list[Sample]) -> dict[str, Any]:
    origins = [sample["origin"] for sample in tuned]
    if origins != [sample["origin"] for sample in base]:
        warn("the two models have other windows of text, so their scores cannot be paired.")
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
    for name, least in (("max_new_tokens", 1), ("max_samples", 1), ("max_length", 2)):
        if getattr(arguments, name) is not None and getattr(arguments, name) < least:
            raise UserError(f"--{name} must be above {least - 1}.")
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
