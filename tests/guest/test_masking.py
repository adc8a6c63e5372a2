"""Masking secrets in output."""

from hypothesis import given
from hypothesis import strategies as st

from sandmesh_worker.guest.masking import Masker, patterns_of

LONG = b"".join(b"%05d" % number for number in range(700))
SECRETS = (b"abab\n", b"token", b"token-and-more", b"first line\n}\nsecond line", LONG, b"")


def masked(*chunks: bytes) -> bytes:
    masker = Masker(patterns_of(SECRETS))
    return b"".join(map(masker.feed, chunks)) + masker.flush()


@given(st.lists(st.sampled_from(SECRETS[:-1]), max_size=4), st.integers(1, 40))
def test_a_secret_is_masked_however_the_output_is_cut(secrets, size):
    output = b"".join(b"<%s>" % secret.strip() for secret in secrets)
    chunks = (output[start : start + size] for start in range(0, len(output), size))
    assert masked(*chunks).replace(b"*", b"") == b"<>" * len(secrets)


def test_the_lines_of_a_secret_are_masked_when_they_are_joined_otherwise():
    assert masked(b"first line } sec", b"ond line") == b"*** } ***"


def test_only_what_may_begin_a_secret_is_held_back():
    masker = Masker(patterns_of(SECRETS))
    assert [masker.feed(b"50%"), masker.feed(b" tok"), masker.flush()] == [b"50%", b" ", b"tok"]
