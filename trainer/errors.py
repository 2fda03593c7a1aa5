"""The one exception that a user can cause."""


class UserError(Exception):
    """Says what is wrong, where, and what to change. Commands print it without a traceback."""


def first_line(error: BaseException) -> str:
    """Enough of a library's error to quote in a message."""
    return str(error).strip().partition("\n")[0] or type(error).__name__
