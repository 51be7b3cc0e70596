"""Mistakes that a user can fix."""


class UserError(Exception):
    """Ends the program with status 2 and this message alone, so the message names the place and the fix."""


class BadRow(Exception):
    """One row of data cannot be used. Whoever catches this adds the file and line."""
