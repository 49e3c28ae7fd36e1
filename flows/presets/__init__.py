"""The shipped specs. The first line of each is a comment that describes it."""

from pathlib import Path


def available() -> dict[str, Path]:
    return {path.stem: path for path in sorted(Path(__file__).parent.glob("*.toml"))}
