"""UCI Adult, read from the copy in this package. See `adult_files/CREDIT.md`."""

import csv
import gzip
from importlib import resources

_Cells = dict[str, tuple[str, ...]]

_COLUMNS = (
    "age",
    "workclass",
    "fnlwgt",
    "education",
    "education-num",
    "marital-status",
    "occupation",
    "relationship",
    "race",
    "sex",
    "capital-gain",
    "capital-loss",
    "hours-per-week",
    "native-country",
    "income",
)


def load_adult() -> tuple[_Cells, _Cells]:
    """The published split: 32,561 training rows and 16,281 test rows."""
    return _read("adult.data"), _read("adult.test")


def _read(name: str) -> _Cells:
    packed = (resources.files("entrenar_jax.data") / "adult_files" / f"{name}.gz").read_bytes()
    lines = gzip.decompress(packed).decode("ascii").splitlines()
    # The files are in C4.5's format: "|" starts a comment, and a row may end in a full stop.
    rows = (line.removesuffix(".") for line in lines if line and not line.startswith("|"))
    columns = zip(*csv.reader(rows, skipinitialspace=True), strict=True)
    return dict(zip(_COLUMNS, columns, strict=True))
