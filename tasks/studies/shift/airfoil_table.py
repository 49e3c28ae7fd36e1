"""Reading the airfoil table, from the user's file or from OpenML."""

from pathlib import Path

import numpy as np

from conformal.arrays import Floats
from conformal.errors import InputError
from tasks.benchmark import openml
from tasks.spreadsheets.dataset import read_dataset

LOGGED = [0, 4]
MINIMUM_ROWS = 400
REMEDY = (
    "Download airfoil_self_noise.dat from the UCI Machine Learning Repository (data set 291), "
    "and run with --set file=PATH."
)


def load_airfoil(file: Path | None) -> tuple[Floats, Floats]:
    """X [N, 5], with logarithms of the frequency and the thickness, and y [N]."""
    if file is None:
        try:
            frame, target = openml.fetch_table("airfoil_self_noise")
        except InputError as error:
            raise InputError(f"{error} {REMEDY}") from error
        X, y = frame.drop(columns=target), frame[target].to_numpy()
    else:
        table = read_dataset(file)
        X, y = table.X, table.y
    numeric = X.select_dtypes("number").to_numpy(dtype=float, copy=True)
    if not (
        numeric.shape == X.shape == (len(y), 5)
        and len(y) >= MINIMUM_ROWS
        and np.isfinite(numeric).all()
        and (numeric[:, LOGGED] > 0).all()
    ):
        raise InputError(
            f"{file or 'The copy on OpenML'} is not the airfoil table. That has hundreds of "
            f"complete rows of six numbers, of which the first and fifth are positive. {REMEDY}"
        )
    numeric[:, LOGGED] = np.log(numeric[:, LOGGED])
    return numeric, np.asarray(y, dtype=float)
