"""Checks that stop a run which would give a wrong result, and --accept, which lets a user overrule one."""

from collections.abc import Iterable
from typing import NamedTuple

from common.errors import UserError

# Each name for --accept, and what it accepts.
CHECKS = {
    "template_drops": "the chat template leaves out tool calls, tools, messages or reasoning",
    "other_prompt": "answers are trained after another prompt than inference sends",
    "unused_columns": "a column that may change a row's meaning is not read",
    "chats_as_text": "chats that are written in the template already are trained as plain text",
    "guessed_files": "the run reads the files or sheets that it lists, and leaves out the others",
    "held_out_leak": "all held-out rows are also trained on",
    "long_rows": "rows are longer than the model's context, or than memory seems to allow",
    "unused_lora_flags": "a LoRA rank, alpha or target list is ignored, and all weights are trained",
    "tokenizer": "the tokenizer does not decode a text to what it encoded, or seems not to be that of prepared data",
    "other_base": "--init_adapter was trained on other base weights",
    "lost_module": "an adapter holds a module of its own recipe, which is left out",
    "lost_best": "the best step's checkpoint is gone, so the result is the last step's",
    "other_draft": "a draft is measured without its own embedding or its sliding window",
    "no_room": "the disk, or the memory for weights and optimiser, seems too small",
    "edited_recipe": "a stored run resumes with code that has changed",
    "other_model": "a loaded result does not compute what its run did",
    "lossy_export": "an export keeps under 90% of the tuning",
    "diverged": "the held-out loss is far above its first value",
    "worse_head": "a tuned MTP head guesses worse than the one that it replaces",
    "other_rows": "a stored run resumes with other rows than it began with",
}


class Finding(NamedTuple):
    """A failed check. The message gives the cause, the count, the first place and the fix."""

    check: str  # a name in CHECKS
    message: str


def accepted_names(accept: str | None) -> set[str]:
    """Returns the names in the value of --accept."""
    names = {name.strip() for name in (accept or "").split(",")} - {""}
    if unknown := names - CHECKS.keys():
        raise UserError(f"--accept does not know {min(unknown)}. Choose from: {', '.join(CHECKS)}.")
    return names


def require_accepted(findings: Iterable[Finding], accept: str | None) -> None:
    """Stops with all the findings that --accept does not name."""
    accepted = accepted_names(accept)
    failed = [finding for finding in findings if finding.check not in accepted]
    if not failed:
        return
    names = ",".join(sorted(accepted | {finding.check for finding in failed}))
    messages = "\n".join(finding.message for finding in failed)
    raise UserError(f"{messages}\nIf you want this all the same, add: --accept {names}")
