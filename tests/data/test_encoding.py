import numpy as np
import pytest

from entrenar_jax.data.encoding import encode_categories, encode_numbers

pytestmark = pytest.mark.filterwarnings("error")


def test_numbers_are_clamped_and_mapped_onto_minus_one_to_one():
    encoded = encode_numbers(["10", "15", "30", "-4", "1e999", "-inf"], (10, 30))
    np.testing.assert_array_equal(encoded[:, 0], [-1, -0.5, 1, -1, 1, -1])
    assert not encoded[:, 1].any()


def test_log_scale_counts_from_the_lower_bound():
    encoded = encode_numbers(["-5", "4", "94"], (-5, 94), log=True)
    np.testing.assert_allclose(encoded[:, 0], [-1, 0, 1], atol=1e-7)


def test_an_edge_belongs_to_the_bin_above_it():
    encoded = encode_numbers(["1.9", "2", "5", "99"], (0, 9), edges=(2, 5))
    np.testing.assert_array_equal(encoded[:, 2:], np.eye(3)[[0, 1, 2, 2]])


@pytest.mark.parametrize("cell", ["?", "", "nan", "twelve"])
def test_a_cell_that_is_no_number_sets_only_the_missing_flag(cell):
    encoded = encode_numbers([cell], (1, 9), log=True, edges=(5,))
    np.testing.assert_array_equal(encoded, [[0, 1, 0, 0]])


def test_missing_and_unlisted_categories_share_the_last_feature():
    encoded = encode_categories(["b", "a", "?", "c"], ["a", "b"])
    np.testing.assert_array_equal(encoded, np.eye(3)[[1, 0, 2, 2]])
