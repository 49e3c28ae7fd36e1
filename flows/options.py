"""How one run is carried out. None of this changes which spec it is."""

import os
from pathlib import Path

from pydantic import Field

from conformal.errors import InputError
from tasks.engine.cluster import check_setting
from tasks.engine.spec import Settings


class Options(Settings):
    fresh: bool = Field(
        default=False, description="Draw new data, from a random seed that is recorded."
    )
    remeasure: bool = Field(
        default=False, description="Run timed steps again, even if they are stored."
    )
    strict: bool = Field(default=False, description="Fail on low coverage, or on a regression.")
    dask: str | None = Field(default=None, description="Local workers, or a scheduler's address.")
    out: Path | None = Field(
        default=None, description="A directory that gets a copy of the outputs."
    )
    folder: Path | None = Field(
        default=None, description="Where relative paths and your modules are."
    )

    @property
    def cluster(self) -> str | None:
        return self.dask or os.environ.get("ICJ_DASK") or None

    def check(self) -> None:
        if self.cluster:
            check_setting(self.cluster)
        if self.out:
            nearest = next(
                path for path in (self.out, *self.out.absolute().parents) if path.exists()
            )
            if not nearest.is_dir() or not os.access(nearest, os.W_OK):
                raise InputError(
                    f"Cannot write into {self.out}. Name a directory that you may write to."
                )
