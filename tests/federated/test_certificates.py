import datetime

import pytest
from cryptography import x509

from entrenar_jax import EntrenarError
from entrenar_jax.federated import certificates
from entrenar_jax.federated.certificates import make_certificate, read_certificate


def test_the_key_is_for_its_owner_alone_and_the_certificate_signs_no_others(tmp_path):
    certificate, key = tmp_path / "new" / "a.crt", tmp_path / "new" / "a.key"
    make_certificate(certificate, key, "Clínica")
    assert key.stat().st_mode & 0o777 == 0o600
    assert b"PRIVATE" not in certificate.read_bytes()
    found = x509.load_der_x509_certificate(read_certificate(certificate))
    assert found.subject.rfc4514_string() == "CN=Clínica"
    assert not found.extensions.get_extension_for_class(x509.BasicConstraints).value.ca


@pytest.mark.parametrize("existing", ["a.crt", "a.key"])
def test_nothing_is_overwritten_or_left_half_made(tmp_path, existing):
    (tmp_path / existing).write_text("mine")
    with pytest.raises(EntrenarError, match=f"{existing} exists"):
        make_certificate(tmp_path / "a.crt", tmp_path / "a.key", "a")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {existing: "mine"}


@pytest.mark.parametrize(
    ("key", "name"), [("a.crt", "a"), ("k", ""), ("k", "é" * 33), ("k", "a\nb"), ("k", "\udcff")]
)
def test_bad_requests_write_nothing(tmp_path, key, name):
    with pytest.raises(EntrenarError):
        make_certificate(tmp_path / "a.crt", tmp_path / key, name)
    assert not list(tmp_path.iterdir())


def test_an_expired_certificate_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(certificates, "_LIFE", datetime.timedelta(hours=-1))
    make_certificate(tmp_path / "a.crt", tmp_path / "a.key", "a")
    with pytest.raises(EntrenarError, match=r"a\.crt is valid only from"):
        read_certificate(tmp_path / "a.crt")


def test_a_certificate_that_went_through_a_windows_editor_is_the_same(tmp_path):
    path = tmp_path / "a.crt"
    make_certificate(path, tmp_path / "a.key", "a")
    clean = read_certificate(path)
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert read_certificate(path) == clean
