"""Derives the name and encryption key of a bucket's object from its digest and a secret.

A digest is in logs and in answers, so it must not be enough to find or decrypt anything.
"""

import hmac

_NAME_LENGTH = 32


def folder_of(secret: bytes) -> str:
    """The key prefix of a deployment's objects, so that no other garbage-collects them."""
    return hmac.digest(secret, b"folder", "sha256").hex()[:_NAME_LENGTH]


def name_of(secret: bytes, digest: str) -> str:
    return hmac.digest(secret, f"name/{digest}".encode(), "sha256").hex()[:_NAME_LENGTH]


def key_of(secret: bytes, digest: str) -> bytes:
    return hmac.digest(secret, f"key/{digest}".encode(), "sha256")
