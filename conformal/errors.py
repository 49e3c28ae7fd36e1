"""Errors and warnings about input."""


class InputError(ValueError):
    """Bad input. The message names the cause and the remedy; `icj` prints it with no traceback."""


class InfiniteIntervalWarning(UserWarning):
    """Some intervals are infinite. They are valid, but say nothing; the message gives the cause."""


class DataWarning(UserWarning):
    """Rows or columns were left out or treated specially. The message names them."""
