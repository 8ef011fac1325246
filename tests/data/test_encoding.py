import numpy as np
import pytest

from entrenar_jax.data.cells import is_missing
from entrenar_jax.data.encoding import category_indices, encode_categories, encode_numbers
from entrenar_jax.data.numbers import read_numbers
from entrenar_jax.data.table import Table

pytestmark = pytest.mark.filterwarnings("error")


def numbers(*cells):
    return read_numbers(Table.of("t", {"x": cells}), ["x"], None)["x"]


def indices(cells, categories):
    return category_indices(Table.of("t", {"x": cells}).categories("x"), categories)


def test_numbers_are_clamped_and_mapped_onto_minus_one_to_one():
    encoded = encode_numbers(numbers("10", "15", "30", "-4", "1e999", "-inf"), (10, 30))
    np.testing.assert_array_equal(encoded[:, 0], [-1, -0.5, 1, -1, 1, -1])
    assert not encoded[:, 1].any()


def test_log_scale_counts_from_the_lower_bound():
    encoded = encode_numbers(numbers("-5", "4", "94"), (-5, 94), log=True)
    np.testing.assert_allclose(encoded[:, 0], [-1, 0, 1], atol=1e-7)


def test_an_edge_belongs_to_the_bin_above_it():
    encoded = encode_numbers(numbers("1.9", "2", "5", "99"), (0, 9), edges=(2, 5))
    np.testing.assert_array_equal(encoded[:, 2:], np.eye(3)[[0, 1, 2, 2]])


@pytest.mark.parametrize("cell", ["?", "", "nan", "twelve", "#DIV/0!", "#DEEL/0!", "N/A", None])
def test_a_cell_that_is_no_number_sets_only_the_missing_flag(cell):
    encoded = encode_numbers(numbers(cell), (1, 9), log=True, edges=(5,))
    np.testing.assert_array_equal(encoded, [[0, 1, 0, 0]])


def test_missing_and_unlisted_categories_share_the_last_feature():
    encoded = encode_categories(indices(["b", "a", "?", "c"], ["a", "b"]), 2)
    np.testing.assert_array_equal(encoded, np.eye(3)[[1, 0, 2, 2]])


@pytest.mark.parametrize(
    ("cell", "category"),
    [
        *((cell, "1") for cell in ("1.0", " 1 ", "+1", "1e0", "1,0", "01", 1, 1.0, True)),
        ("TRUE", "true"),
        (np.float32(0.1), "0.1"),
        (-0.0, "0"),
        (1e20, "100000000000000000000"),
        ("Ma\u0301laga", "Málaga"),
        ("New\u00a0York", "New York"),
    ],
)
def test_spellings_of_one_category_match(cell, category):
    assert indices([cell], ["other", category]).tolist() == [1]


def test_codes_that_differ_stay_apart():
    codes = ["7", "007", "a", "A", "9007199254740992", "9007199254740993", "1,234", "1.234"]
    assert indices(codes, codes).tolist() == list(range(len(codes)))


def test_case_is_ignored_where_that_leaves_one_category():
    found = indices(["JA", "öl", "Ab", "AB", "ab"], ["ja", "ÖL", "ab", "AB"])
    assert found.tolist() == [0, 1, 4, 3, 2]


def test_a_spreadsheets_errors_are_missing_and_other_text_with_a_hash_is_not():
    errors = "#N/A #n/a #NV #N/D #N/B #DIV/0! #¡DIV/0! #WERT! #VALUE! #¿NOMBRE? #ЗНАЧ! #Н/Д"
    assert all(map(is_missing, errors.split()))
    assert not any(map(is_missing, ["#", "#1", "#FFF", "#go!", "C#", "#1!"]))
