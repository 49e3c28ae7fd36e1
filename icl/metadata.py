"""Finding checkpoints and reading their metadata, without importing torch."""

import json
from pathlib import Path
from typing import Any

METADATA = "model.json"
SHIPPED = Path(__file__).parent / "shipped"


def list_shipped_names() -> list[str]:
    return sorted(path.parent.name for path in SHIPPED.glob(f"*/{METADATA}"))


def read_metadata(directory: Path, default: dict[str, Any] | None = None) -> dict[str, Any]:
    """The contents of `model.json`, or `default` if one is given and the file is absent."""
    if default is not None and not (directory / METADATA).exists():
        return default
    return dict(json.loads((directory / METADATA).read_bytes()))
