import gzip
import hashlib
from collections import Counter
from importlib import resources

import pytest

from entrenar_jax.data.adult import load_adult


@pytest.mark.parametrize(
    ("name", "md5"),
    [
        ("adult.data", "5d7c39d7b8804f071cdd1f2a7c460872"),
        ("adult.test", "35238206dfdf7f1fe215bbb874adecdc"),
    ],
)
def test_shipped_files_are_the_originals_and_are_credited(name, md5):
    folder = resources.files("entrenar_jax.data") / "adult_files"
    original = gzip.decompress((folder / f"{name}.gz").read_bytes())
    assert hashlib.md5(original, usedforsecurity=False).hexdigest() == md5
    assert md5 in (folder / "CREDIT.md").read_text(encoding="utf-8")


def test_both_splits_have_the_published_rows_and_one_spelling_of_the_label():
    train, test = load_adult()
    assert Counter(train["income"]) == {"<=50K": 24720, ">50K": 7841}
    assert Counter(test["income"]) == {"<=50K": 12435, ">50K": 3846}
    first = {name: cells[0] for name, cells in test.items()}
    assert (first["age"], first["education"], first["hours-per-week"]) == ("25", "11th", "40")
