"""Text for the Markdown fields of MLflow and Prefect."""

import re

from conformal.errors import InputError
from tasks.errors import RunError


def escape_markdown(text: str) -> str:
    """Return `text` on one line, escaped so that Markdown renders it literally."""
    # Character references, since MLflow's renderer does not accept every backslash escape.
    return re.sub(
        r"[\\`*_\[\]<>|~#&$]", lambda match: f"&#{ord(match[0])};", " ".join(text.split())
    )


def format_exception(error: BaseException) -> str:
    """Return the message, preceded by the type unless it is one of the project's errors."""
    is_expected = isinstance(error, InputError | RunError)
    return str(error) if is_expected else f"{type(error).__name__}: {error}"
