import jax
import numpy as np
import pytest
from scipy import stats

import entrenar_jax as ej
from entrenar_jax.random import chacha, keys
from entrenar_jax.random.host import HostRandom
from tests.random.reference import random_words, stream


def fixed_secure_key(seed):
    return jax.random.wrap_key_data(
        random_words(seed, 8), impl=jax.random.key_impl(ej.secure_key())
    )


def test_secure_keys_have_256_fresh_bits():
    words = np.stack([jax.random.key_data(ej.secure_key()) for _ in range(64)])
    assert words.shape == (64, 8)
    assert np.all(np.bitwise_or.reduce(words) == 2**32 - 1)
    assert np.all(np.bitwise_and.reduce(words) == 0)


def test_only_a_secure_key_and_its_children_count_as_secure():
    key = ej.secure_key()
    assert all(map(keys.is_secure, [key, jax.random.fold_in(key, 1), *jax.random.split(key)]))
    assert not any(map(keys.is_secure, [jax.random.key(0), jax.random.PRNGKey(0)]))


def test_no_two_uses_of_a_key_share_a_word():
    key = fixed_secure_key(0)
    derived = [
        jax.random.split(key, 3),
        jax.random.fold_in(key, 0),
        jax.random.fold_in(key, 1),
        keys.example_keys(key, 5),
        key,
    ]
    words = [jax.random.key_data(x).ravel() for x in derived] + [jax.random.bits(key, (32,))]
    assert len(np.unique(np.concatenate(words))) == sum(map(len, words))


def test_split_keys_are_the_ciphers_stream():
    key = fixed_secure_key(1)
    expected = stream(jax.random.key_data(key), keys.make_nonce("split"), 2).reshape(4, 8)
    np.testing.assert_array_equal(jax.random.key_data(jax.random.split(key, 4)), expected)


def test_jax_samplers_accept_a_secure_key():
    values = jax.random.uniform(fixed_secure_key(2), (20_000,))
    assert stats.kstest(values, "uniform").pvalue > 1e-3


@pytest.mark.parametrize("value", [271828, np.uint32([271828] * 3), None])
def test_a_bad_key_is_refused_without_being_shown(value):
    with pytest.raises(ej.EntrenarError, match="secure_key") as error:
        keys.as_key(value)
    assert "271828" not in str(error.value)


def test_host_streams_are_uniform_and_differ_by_index_and_purpose():
    key = fixed_secure_key(3)
    draws = [HostRandom(key, p).uniform([i], 20_000)[0] for p, i in (("a", 0), ("a", 1), ("b", 0))]
    assert stats.kstest(np.concatenate(draws), "uniform").pvalue > 1e-3
    assert np.abs(np.corrcoef(draws) - np.eye(3)).max() < 0.03
    np.testing.assert_array_equal(
        HostRandom(key, "a").uniform([0, 1], 10), [d[:10] for d in draws[:2]]
    )


def test_each_host_stream_is_chacha20_under_its_own_nonce_from_the_first_block():
    key = ej.secure_key()
    for index, drawn in zip((7, 3), HostRandom(key, "a").uniform([7, 3], 5), strict=True):
        words = np.asarray(chacha.blocks(keys.key_words(key), keys.make_nonce("a", index), 2)).T
        high = np.ascontiguousarray(words).view("<u8").ravel()[:10:2]
        np.testing.assert_allclose(drawn, high * 2.0**-64, rtol=1e-12)
