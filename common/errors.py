"""Mistakes that a user can fix."""


class UserError(Exception):
    """Ends the program with status 2 and this message alone, so the message names the place and the fix."""


class ScoreError(UserError):
    """A score cannot be computed for answers that are written already."""


class BadRow(Exception):
    """One row of data cannot be used. Whoever catches this adds the file and line."""


def is_out_of_memory(error: Exception) -> bool:
    """Whether the error says that the host or the device has no memory left, whichever library raised it."""
    return (
        isinstance(error, MemoryError)
        or type(error).__name__ == "OutOfMemoryError"
        or any(words in str(error) for words in ("out of memory", "can't allocate memory"))
    )
