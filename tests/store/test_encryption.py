"""The format in which objects are encrypted."""

import io
import random

import pytest

from sandmesh_worker.documents import DamagedError, NewerFormatError
from sandmesh_worker.storage import encryption
from sandmesh_worker.storage.encryption import HEADER_BYTES, TAG_BYTES, Decryptor, read_up_to

KEY = bytes(range(32))
CHUNK = 16
TEXT = b"the same sixteen" * 3 + b"and a rest"


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(encryption, "CHUNK_BYTES", CHUNK)


def encrypt(data, key=KEY, label="a"):
    pieces = (data[start : start + 7] for start in range(0, len(data), 7))
    return b"".join(encryption.encrypted(pieces, key, label))


def unseal(encrypted, key=KEY, label="a"):
    return read_up_to(Decryptor(io.BytesIO(encrypted), key, label), 1000)


def chunks_of(encrypted):
    size = CHUNK + TAG_BYTES
    return [encrypted[start : start + size] for start in range(HEADER_BYTES, len(encrypted), size)]


def test_data_of_every_length_comes_back():
    for length in range(4 * CHUNK):
        data = random.Random(length).randbytes(length)
        assert unseal(encrypt(data)) == data


def test_equal_data_is_never_sealed_alike():
    chunks = chunks_of(encrypt(TEXT)) + chunks_of(encrypt(TEXT))
    assert len({chunk[:CHUNK] for chunk in chunks}) == len(chunks) == 8


@pytest.mark.parametrize("data", [TEXT, TEXT[: 2 * CHUNK], b""])
def test_every_cut_flipped_bit_and_addition_is_refused(data):
    whole = encrypt(data)
    cut = [whole[:size] for size in range(len(whole))]
    flipped = [whole[:n] + bytes([whole[n] ^ 1]) + whole[n + 1 :] for n in range(len(whole))]
    for damaged in (*cut, *flipped, whole + b"x", whole + whole[HEADER_BYTES:]):
        with pytest.raises(DamagedError):
            unseal(damaged)


def test_chunks_cannot_be_reordered_dropped_repeated_or_borrowed():
    whole = encrypt(TEXT)
    a, b, c, last = chunks_of(whole)
    borrowed = chunks_of(encrypt(TEXT))[1]
    assert unseal(whole[:HEADER_BYTES] + a + b + c + last) == TEXT
    for chunks in ([b, a, c], [a, c], [a, a, b, c], [a, borrowed, c]):
        with pytest.raises(DamagedError):
            unseal(whole[:HEADER_BYTES] + b"".join(chunks) + last)


@pytest.mark.parametrize("other", [{"key": bytes(32)}, {"label": "b"}])
def test_an_object_opens_only_with_its_own_key_and_in_its_own_place(other):
    with pytest.raises(DamagedError):
        unseal(encrypt(TEXT), **other)


def test_a_later_format_is_refused_as_such():
    with pytest.raises(NewerFormatError, match="format 2"):
        unseal(encrypt(TEXT).replace(b"sandmesh\x01", b"sandmesh\x02", 1))


def test_nothing_is_sealed_without_a_key():
    with pytest.raises(ValueError, match="no key"):
        encrypt(TEXT, key=b"")
