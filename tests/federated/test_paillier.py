import math
import random

import gmpy2
import numpy as np
import phe
import pytest

from entrenar_jax import EntrenarError
from entrenar_jax.federated.messages import PeerError
from entrenar_jax.federated.paillier import Powers, PrivateKey, PublicKey, to_rows


@pytest.fixture(scope="module")
def secret():
    return PrivateKey.generate(2048)


def test_phe_decrypts_ours_and_we_decrypt_phes(secret):
    key, n = secret.public, int(secret.public.n)
    public = phe.PaillierPublicKey(n)
    private = phe.PaillierPrivateKey(public, int(secret.p), int(secret.q))
    values = [0, 1, n - 1, n // 2, int(secret.p), random.Random(0).randrange(n)]
    assert n.bit_length() == 2048
    assert [private.raw_decrypt(int(key.encrypt(value))) for value in values] == values
    assert secret.decrypt([public.raw_encrypt(value) for value in values]) == values
    total = key.add(key.encrypt(-12), public.raw_encrypt(5))
    assert key.signed(private.raw_decrypt(int(total))) == -7


def test_a_key_made_by_phe_works():
    public, private = phe.generate_paillier_keypair(n_length=512)
    ours = PrivateKey(private.p, private.q)
    assert ours.decrypt([public.raw_encrypt(5)]) == [5]
    assert private.raw_decrypt(int(ours.public.encrypt(6))) == 6


def test_randomness_is_fresh_and_longer_than_the_key(secret, monkeypatch):
    key = secret.public
    assert len({key.encrypt(0) for _ in range(20)}) == 20
    monkeypatch.setattr("secrets.randbits", lambda bits: 2**bits - 1)
    assert key.encrypt(0) == gmpy2.powmod(key.base, 2 ** (2048 + 128) - 1, key.square)


@pytest.mark.parametrize("uses", [0, 10, 100, 10_000])
@pytest.mark.parametrize("bits", [1, 8, 29])
def test_tables_give_the_product_of_powers(bits, uses):
    rng, modulus = random.Random(bits), 2**127 - 1
    bases = [rng.randrange(modulus) for _ in range(3)]
    powers = Powers(bases, bits, gmpy2.mpz(modulus), uses)
    for exponents in [[0] * 3, [2**bits - 1] * 3, [rng.getrandbits(bits) for _ in bases]]:
        assert powers(exponents) == math.prod(map(pow, bases, exponents, [modulus] * 3)) % modulus


@pytest.mark.parametrize("bits", [1024, 2046, 2049, 10**6, 2048.0, True])
def test_other_key_lengths_are_refused(bits):
    with pytest.raises(EntrenarError, match="key_length must be"):
        PrivateKey.generate(bits)


def test_a_received_key_is_checked(secret):
    def received(n, base):
        return PublicKey.received(int(n).to_bytes(600), int(base).to_bytes(600), 2048)

    n, base = secret.public.n, secret.public.base
    assert received(n, base).base == base
    for bad_n, bad_base, words in [
        (0, base, "has 0 bits"),
        (secret.p * 65537, base, "and key_length is 2048"),
        (n + 1, base, "two large primes"),
        (n - n % 65521, base, "two large primes"),
        (secret.p**2, base, "two large primes"),
        (2**2047 + 1919, base, "two large primes"),
        *((n, bad, "randomise") for bad in (0, 1, n + 1, n**2 - 1, secret.p, base + n**2)),
    ]:
        with pytest.raises(PeerError, match=words):
            received(bad_n, bad_base)


def test_received_numbers_are_checked(secret):
    key = secret.public
    good = [key.encrypt(1), 1]
    assert key.read_ciphertexts(to_rows(good, 512)) == good
    for bad in (0, key.square + 1, 3 * secret.q):
        with pytest.raises(PeerError, match="ciphertext"):
            key.read_ciphertexts(to_rows([*good, bad], 513))
    with pytest.raises(PeerError, match="plaintext"):
        key.read_plaintexts(np.full((1, 256), 255, np.uint8))
