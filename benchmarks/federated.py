"""Times an encrypted epoch, element-wise encryption and the intersection, in two threads.

python -m benchmarks.federated [epoch] [elementwise] [intersection]
"""

import argparse
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from entrenar_jax.federated import paillier
from entrenar_jax.federated.channel import channel_pair
from entrenar_jax.federated.exchange import guest_exchange, host_exchange
from entrenar_jax.federated.extra import gmpy2
from entrenar_jax.federated.intersection import intersect
from entrenar_jax.federated.terms import Terms

KEY_LENGTH = 2048


def together(guest, host):
    """Both sides' results and the seconds until the later one."""
    start = time.perf_counter()
    with ThreadPoolExecutor(2) as pool:
        futures = pool.submit(guest), pool.submit(host)
        return *(future.result() for future in futures), time.perf_counter() - start


def problem(n, d):
    rng = np.random.default_rng(0)
    a, b, y = rng.uniform(-1, 1, (n, d)), rng.uniform(-1, 1, (n, d)), rng.choice([-1.0, 1.0], n)
    return y @ a / n, a, b, y


def error(c, gradient, phi, a, b, y):
    r = b @ phi / 4 - y / 2
    return max(abs(c - r @ b).max(), abs(gradient - np.outer(r, phi) + a / len(phi)).max())


def packed(n, d, key_length=KEY_LENGTH):
    """Rows of (what, seconds, bytes both ways, largest error)."""
    phi, a, b, y = problem(n, d)
    one, other = channel_pair(60)
    settings = {"mode": "encrypted", "key_length": key_length, "alpha": 1.0, "dim": d}
    settings |= {"num_shared": n, "bound": 1.0, "label_bound": 1.0}
    rows = []

    def measure(what, on_guest, on_host, check):
        before = one.bytes_sent + other.bytes_sent
        *results, seconds = together(on_guest, on_host)
        rows.append((what, seconds, one.bytes_sent + other.bytes_sent - before, check(*results)))
        return results

    def guest_epoch():
        guest.share(phi, a, y)
        return guest.gradient(phi, y)

    def host_epoch():
        host.share(b)
        return host.gradient(b)

    def wrong(ours, gradient):
        return error(ours[0], gradient, phi, a, b, y)

    with one, other:
        guest, host = measure(
            "keys",
            lambda: guest_exchange(one, Terms(**settings)),
            lambda: host_exchange(other, Terms(**settings)),
            lambda *_: None,
        )
        measure("first epoch", guest_epoch, host_epoch, wrong)
        measure("later epoch", guest_epoch, host_epoch, wrong)
        measure(
            "further local step", lambda: guest.gradient(phi, y), lambda: host.gradient(b), wrong
        )
        measure(
            "scores",
            lambda: guest.score(phi),
            lambda: host.score(b),
            lambda scores, _: abs(scores - b @ phi).max(),
        )
    return rows


def elementwise(n, d, key_length=KEY_LENGTH):
    """One number to a ciphertext and a d×d matrix a row from each side, as in FATE.

    It encrypts and decrypts with the same code as the packed protocol.
    """
    phi, a, b, y = problem(n, d)
    guest, host = (paillier.PrivateKey.generate(key_length) for _ in range(2))
    scale, sent = 2**24, []

    def encrypt(key, values, scale):
        sent.append(values.size * 2 * key.size)
        return np.frompyfunc(lambda value: key.encrypt(round(value * scale)), 1, 1)(values)

    def open_sums(secret, sums):
        """Each sum is a list of ciphertexts with their weights."""
        key, masks, masked = secret.public, [], []
        for terms in sums:
            masks.append(key.mask())
            total = key.encrypt(masks[-1])
            for ciphertext, weight in terms:
                total = key.add(total, gmpy2.powmod(ciphertext, round(weight * scale), key.square))
            masked.append(total)
        sent.append(len(masks) * 3 * key.size)
        opened = zip(secret.decrypt(masked), masks, strict=True)
        return np.array([key.signed(value - mask) / scale**2 for value, mask in opened])

    def for_host():
        m = encrypt(guest.public, np.tile(np.outer(phi, phi) / 4, (n, 1, 1)), scale)
        h = encrypt(guest.public, -np.outer(y, phi) / 2 - a / d, scale)
        sums = ([*zip(m[i, k], b[i], strict=True), (h[i, k], 1)] for i, k in np.ndindex(n, d))
        return open_sums(guest, sums).reshape(n, d)

    def for_guest():
        m = encrypt(host.public, b[:, :, None] * b[:, None, :], scale)
        rows = encrypt(host.public, b, scale)
        weights = np.concatenate([np.tile(phi / 4, n), -y / 2])
        sums = (zip([*m[:, k].flat, *rows[:, k]], weights, strict=True) for k in range(d))
        open_sums(host, ([(entry, 1)] for entry in rows.flat))
        return open_sums(host, sums)

    c, gradient, seconds = together(for_guest, for_host)
    return [("first epoch", seconds, sum(sent), error(c, gradient, phi, a, b, y))]


def intersection(count):
    ours, theirs = ([f"id{i}" for i in range(s, s + count)] for s in (0, count // 2))
    one, other = channel_pair(60)
    with one, other:
        places, _, seconds = together(
            lambda: intersect(one, ours, is_guest=True),
            lambda: intersect(other, theirs, is_guest=False),
        )
    if [ours[place] for place in places] != sorted(set(ours) & set(theirs)):
        raise SystemExit("The intersection is wrong.")
    return [("half shared", seconds, one.bytes_sent + other.bytes_sent, None)]


PARTS = {
    "epoch": [("packed, n=1000, d=32", lambda: packed(1000, 32))],
    "elementwise": [
        ("packed, n=4, d=32", lambda: packed(4, 32)[1:2]),
        ("element-wise, n=4, d=32", lambda: elementwise(4, 32)),
    ],
    "intersection": [("100,000 IDs a side", lambda: intersection(100_000))],
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}")
    parts = parser.parse_args().parts or list(PARTS)
    if unknown := set(parts) - set(PARTS):
        parser.error(f"no such part: {', '.join(sorted(unknown))}")
    print("| Case | Work | Seconds | MB sent | Largest error |\n|---|---|---|---|---|")
    for case, run in (entry for part in parts for entry in PARTS[part]):
        for what, seconds, size, wrong in run():
            shown = "" if wrong is None else f"{wrong:.0e}"
            print(f"| {case} | {what} | {seconds:.2f} | {size / 1e6:.3f} | {shown} |", flush=True)


if __name__ == "__main__":
    main()
