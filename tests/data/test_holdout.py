from collections import Counter

import numpy as np
from scipy import stats

from entrenar_jax.data.holdout import held_out


def test_removing_a_record_moves_no_other():
    records = np.random.default_rng(0).normal(size=(200, 3))
    held = held_out([records], 0.3)
    for gone in range(200):
        rest = held_out([np.delete(records, gone, axis=0)], 0.3)
        np.testing.assert_array_equal(rest, np.delete(held, gone))


def test_among_equal_records_the_training_set_loses_at_most_the_removed_one():
    records = np.random.default_rng(0).integers(0, 4, 200)
    train = Counter(records[~held_out([records], 0.3)])
    for gone in range(200):
        rest = np.delete(records, gone)
        after = Counter(rest[~held_out([rest], 0.3)])
        assert after in (train, train - Counter([records[gone]]))


def test_the_share_holds_for_distinct_and_for_equal_records():
    for records in (np.arange(20_000), np.zeros(20_000)):
        held = held_out([records], 0.2)
        assert stats.binomtest(int(held.sum()), 20_000, 0.2).pvalue > 1e-3
        assert abs(np.corrcoef(held[1:], held[:-1])[0, 1]) < 0.03


def test_order_and_the_bits_of_zero_and_nan_have_no_say():
    index = np.arange(100)
    held = held_out([index, np.tile([0.0, np.nan], (100, 1))], 0.5)
    again = held_out([index[::-1].astype(">i8"), np.tile([-0.0, -np.nan], (100, 1))], 0.5)
    np.testing.assert_array_equal(held, again[::-1])
