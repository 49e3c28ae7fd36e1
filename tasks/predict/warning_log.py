"""The library's warnings and errors, in terms of the command's files and options."""

import re
import warnings
from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from pathlib import Path

from conformal.errors import DataWarning, InfiniteIntervalWarning, InputError

_LIBRARY_WARNINGS: tuple[type[Warning], ...] = (DataWarning, InfiniteIntervalWarning)
_DEVELOPER_WARNINGS = (
    DeprecationWarning,
    PendingDeprecationWarning,
    FutureWarning,
    ResourceWarning,
)
_NUMBERS = re.compile(r"(?<![\w'])\d[\d, ]*(and [\d,]+ more)?")
_REMEDIES = {
    "pass a distinct value of groups for each row": (
        "pass --group with a column that differs in every row"
    ),
    r"Drop it from X( and fit again)?": "Leave it out with --ignore",
    "or drop the column": "or leave the column out with --ignore",
    r'\b(method|score)="([^"]+)"': r"--\1 \2",
    r"\bratio_bound\b": "--ratio-bound",
    ", or raise memory_limit": "",
}


def convert_remedies(message: str) -> str:
    """Replace the library's parameters in `message` with the command's options."""
    for pattern, replacement in _REMEDIES.items():
        message = re.sub(pattern, replacement, message)
    return message


class WarningLog:
    """Collects each distinct warning once."""

    def __init__(self) -> None:
        self._records: dict[Hashable, tuple[type[Warning], str]] = {}
        self._chunk_counts: Counter[str] = Counter()
        """By message without its numbers: the chunks of rows that raised it."""

    @contextmanager
    def capture(self, path: Path | None = None, is_chunk: bool = False) -> Iterator[None]:
        """`path` is the file that the row numbers of warnings and errors refer to.

        With `is_chunk`, a warning that differs from an earlier chunk's only in its numbers is
        counted instead of kept.
        """
        prefix = f"{path}: " if path else ""
        with warnings.catch_warnings(record=True) as caught:
            for category in _LIBRARY_WARNINGS:
                warnings.simplefilter("always", category)
            try:
                yield
            except InputError as error:
                if re.search(r"\brow \d", str(error)):
                    raise InputError(f"{prefix}{error}") from error
                raise
        patterns = set()
        for warning in caught:
            category, text = warning.category, " ".join(str(warning.message).split())
            if issubclass(category, _LIBRARY_WARNINGS):
                named = "" if text.startswith(prefix) else prefix
                message = named + convert_remedies(text)
                patterns.add(pattern := _NUMBERS.sub("", message))
                if not (is_chunk and self._chunk_counts[pattern]):
                    self._records[message] = category, message
            elif not issubclass(category, _DEVELOPER_WARNINGS):
                # A learner repeats its warning in every fit, often with other numbers.
                self._records.setdefault((warning.filename, warning.lineno), (category, text))
        self._chunk_counts.update(patterns if is_chunk else ())

    def discard_category(self, category: type[Warning]) -> None:
        self._records = {k: record for k, record in self._records.items() if record[0] != category}

    def get_messages(self, category: type[Warning] = Warning) -> list[str]:
        messages, records = [], self._records.values()
        for message in dict.fromkeys(text for kind, text in records if issubclass(kind, category)):
            count = self._chunk_counts[_NUMBERS.sub("", message)]
            suffix = f" This is for the first of {count:,} chunks of rows that have this warning."
            messages.append(message + suffix * (count > 1))
        return messages
