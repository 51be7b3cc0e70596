"""The count of all that reading dropped, changed or left unused, which every run shows."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

MAX_NAMED = 60
MUCH = 0.05  # of the rows
ANOTHER_TEMPLATE = "To keep it, give a template that has a place for it with --chat_template."
HINTS = {
    "earlier answer's reasoning": "--train_on each keeps it.",
    "tool call dropped": "--chat_template chatml_tools writes them.",
    "dropped by the template": ANOTHER_TEMPLATE,
    "control token": "If these are meant as control tokens, add --keep_control_tokens.",
    "--max_length": "Raise --max_length.",
}


@dataclass
class DataStats:
    """Counts the rows that were dropped or changed, and keeps the first place of each kind."""

    dropped: Counter[str] = field(default_factory=Counter)  # reason -> rows
    notes: Counter[str] = field(default_factory=Counter)  # what happened to rows that were kept -> times
    examples: dict[str, str] = field(default_factory=dict)  # reason or note -> where it first happened
    stop_tokens: set[int] = field(default_factory=set)
    unused: set[str] = field(default_factory=set)  # columns and keys
    warnings: list[str] = field(default_factory=list)
    unused_rows: Counter[str] = field(default_factory=Counter)  # the rows that have each of `unused`
    longest: int = 0  # the most tokens in a chat, or in one member of a group
    rows_with_answers: int = 0
    answer_ends: Counter[int] = field(default_factory=Counter)  # beyond --max_length -> rows

    def drop(self, reason: str, origin: str) -> None:
        self.dropped[reason] += 1
        self.examples.setdefault(reason, origin)

    def note(self, what: str, origin: str, count: int = 1) -> None:
        self.notes[what] += count
        self.examples.setdefault(what, origin)

    def leave_unused(self, names: Iterable[str]) -> None:
        for name in names:
            if name in self.unused or len(self.unused) <= MAX_NAMED:
                self.unused.add(name)
                self.unused_rows[name] += 1

    def warn(self, message: str) -> None:
        if message not in self.warnings and len(self.warnings) < MAX_NAMED:
            self.warnings.append(message)

    def add(self, later: "DataStats") -> None:
        self.dropped += later.dropped
        self.notes += later.notes
        self.longest = max(self.longest, later.longest)
        self.rows_with_answers += later.rows_with_answers
        self.answer_ends += later.answer_ends
        self.examples = later.examples | self.examples
        self.stop_tokens |= later.stop_tokens
        self.unused = set(sorted(self.unused | later.unused)[: MAX_NAMED + 1])
        self.unused_rows = Counter({name: self.unused_rows[name] + later.unused_rows[name] for name in self.unused})
        for message in later.warnings:
            self.warn(message)

    def as_json(self) -> dict[str, Any]:
        return vars(self) | {"stop_tokens": sorted(self.stop_tokens), "unused": sorted(self.unused)}

    @staticmethod
    def from_json(stored: dict[str, Any]) -> "DataStats":
        counts = Counter(stored["dropped"]), Counter(stored["notes"]), stored["examples"], set(stored["stop_tokens"])
        stats = DataStats(*counts, set(stored.get("unused", [])), stored.get("warnings", []))
        stats.unused_rows.update(stored.get("unused_rows", {}))
        stats.longest = stored.get("longest", 0)
        stats.rows_with_answers = stored.get("rows_with_answers", 0)
        stats.answer_ends.update({int(end): rows for end, rows in stored.get("answer_ends", {}).items()})
        return stats

    def lines(self, rows: int = 0) -> list[str]:
        """Returns the summary. What happened to much of the `rows` comes with the flag that helps."""
        lines = []
        for verb, counts in (("dropped ", self.dropped), ("", self.notes)):
            for what, count in counts.most_common():
                first = f" (first: {self.examples[what]})" if what in self.examples else ""
                hints = [hint for words, hint in HINTS.items() if words in what and count >= MUCH * rows]
                lines.append(f"  {verb}{count:,} x {what}{first}{''.join(f'. {hint}' for hint in hints[:1])}")
        if names := sorted(self.unused):
            more = " and more" if len(names) > MAX_NAMED else ""
            lines.append(f"  not used: {', '.join(names[:MAX_NAMED])}{more}")
        if self.unused_rows:
            lines.append(
                f"    rows with each: {'; '.join(f'{self.unused_rows[name]:,}' for name in names[:MAX_NAMED])}"
            )
        return lines + [f"warning: {message}" for message in self.warnings]
