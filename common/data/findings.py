"""The checks on what reading has made of a source."""

import re

from common.checks import Finding
from common.data.encode import CHAT_AS_TEXT, DOUBTFUL_COLUMN, OTHER_PROMPT
from common.data.stats import DataStats
from common.data.tables import UNREAD_SHEET
from common.flags import Flags
from common.masking.turns import CLOSED_THOUGHT, OPEN_THOUGHT

SWITCH_THINKING = """give --chat_template_kwargs '{{"enable_thinking": {}}}' if the template takes that"""
# A pattern for a note of `DataStats`, the check that it fails, and the fix.
FAILED_BY_NOTES = (
    (
        "(tool (call|call's arguments|list|message)|'properties' of a tool) dropped",
        "template_drops",
        "Give a template that writes tools, such as --chat_template chatml_tools.",
    ),
    (r"(\w+ message|reasoning) dropped", "template_drops", "Give a --chat_template that has a place for it."),
    (OPEN_THOUGHT, "other_prompt", f"Add the reasoning, or {SWITCH_THINKING.format('false')}."),
    (CLOSED_THOUGHT, "other_prompt", f"Remove the reasoning, or {SWITCH_THINKING.format('true')}."),
    (OTHER_PROMPT, "other_prompt", "Give pairs that differ only in their last answer, or --train_on all."),
    (CHAT_AS_TEXT, "chats_as_text", "The user's turns would be trained too. Give these rows as `messages`."),
    (
        DOUBTFUL_COLUMN,
        "unused_columns",
        "Work it into the prompt or the answer, or remove it, or name the columns to train on with --prompt_field and "
        "--response_field, --messages_field or --text_field.",
    ),
)


def findings_of(stats: DataStats, flags: Flags) -> list[Finding]:
    """Returns the checks that a source's rows fail."""
    findings = []
    for note, count in stats.notes.items():
        if note == OTHER_PROMPT and flags.train_on:  # the user has decided
            continue
        for pattern, check, fix in FAILED_BY_NOTES:
            if re.match(pattern, note):
                findings.append(Finding(check, f"{count:,} x {note} (first: {stats.examples[note]}). {fix}"))
                break
    for message in stats.warnings:
        if message.endswith(UNREAD_SHEET):
            findings.append(Finding("guessed_files", f"{message} Save each sheet as a file of its own."))
    return findings
