import random
from fractions import Fraction

import numpy as np
import pytest

from entrenar_jax import EntrenarError
from entrenar_jax.federated.messages import PeerError
from entrenar_jax.federated.packing import Fixed, Product, Slots


@pytest.mark.parametrize("limit", [1, 2**15 - 1, 2**15, 2**16 - 1, 12345])
def test_signed_values_survive_the_smallest_modulus_of_a_key_length(limit):
    rng, slots, n = random.Random(limit), Slots(Fixed(3, limit), 256), 2**255 + 1
    for length in (0, 1, slots.count, slots.count + 1, 3 * slots.count):
        mixed = [rng.choice([-limit, -1, 0, 1, limit]) for _ in range(length)]
        for values in (mixed, [limit] * length, [-limit] * length):
            residues = [(x + n // 2) % n - n // 2 for x in slots.pack(values)]
            assert len(residues) == slots.needed(length)
            assert slots.unpack(residues, length) == [value / 8 for value in values]


def test_overflow_is_refused_going_in_and_coming_out():
    slots = Slots(Fixed(0, 100), 256)
    with pytest.raises(EntrenarError, match="too large"):
        slots.pack([0, -101])
    for plaintext in (101, -101 << 8, 1 << 16, -1 << 200):
        with pytest.raises(PeerError, match="overflows"):
            slots.unpack([plaintext], 2)
    for value in (1.01, -1e308, np.nan):
        with pytest.raises(EntrenarError):
            Fixed.of(Fraction(1), 20).encode(np.array([[value]]), "b")


@pytest.mark.parametrize("seed", range(20))
def test_the_largest_product_fits_and_rounding_is_within_the_precision(seed):
    rng = np.random.default_rng(seed)
    dim, (left, right, offset) = int(rng.integers(1, 99)), 10 ** rng.uniform(-3, 4, 3)
    product = Product.of(dim, *map(Fraction, (left, right, offset)), 22)
    ((u,),) = product.left.encode(np.array([[left]]), "u")
    ((v,),) = product.right.encode(np.array([[right]]), "v")
    ((h,),) = product.offset.encode(np.array([[offset]]), "h")
    assert dim * u * v + h + product.dither_limit <= product.result.limit
    exact = dim * Fraction(left) * Fraction(right) + Fraction(offset)
    assert abs(Fraction(dim * u * v + h, 2**product.result.bits) - exact) < 1.01 * 2**-22
    dither = [product.dither() / 2**product.result.bits for _ in range(300)]
    assert -(2**-22) <= min(dither) < -(2**-23) < 2**-23 < max(dither) < 2**-22
