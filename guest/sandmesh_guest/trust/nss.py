"""Edits NSS's `cert9.db`, where Chromium and its headless shell look for a user's CAs.

It is an SQLite table of PKCS #11 objects, with a column for each attribute.
"""

import sqlite3
from collections.abc import Sequence
from contextlib import closing
from hashlib import md5, sha1

from sandmesh_guest.trust.certificates import Certificate

_CLASS, _TOKEN, _PRIVATE, _LABEL, _VALUE, _MODIFIABLE = 0x0, 0x1, 0x2, 0x3, 0x11, 0x170
_TYPE, _ISSUER, _SERIAL, _SUBJECT, _ID = 0x80, 0x81, 0x82, 0x101, 0x102
_NSS, _TRUST = 0xCE534350, 0xCE536350
_SERVERS, _CLIENTS, _CODE, _MAIL, _STEP_UP = (_TRUST + number for number in (8, 9, 10, 11, 16))
_SHA1, _MD5 = _TRUST + 100, _TRUST + 101
_TRUST_CLASS, _TRUSTED_CA, _MUST_VERIFY = ((_NSS + number).to_bytes(4) for number in (3, 2, 3))
# Those of certificates, public keys and trust, which NSS may store here later.
_COLUMNS = (
    *range(0x4),
    *range(0x10, 0x13),
    *range(0x80, 0x8C),
    *range(0x100, 0x112),
    *range(0x120, 0x135),
    *range(0x160, 0x182),
    *range(_NSS + 1, _NSS + 25),
    *range(_TRUST + 1, _TRUST + 17),
    _SHA1,
    _MD5,
)


def edit(database: bytes, remove: Sequence[Certificate], add: Sequence[Certificate]) -> bytes:
    """Removes and adds CAs for servers. An empty database is made, and a damaged one is kept."""
    if all(each.der in database for each in add) and set(add) == set(remove):
        return database
    try:
        with closing(sqlite3.connect(":memory:", isolation_level=None)) as sql:
            if database:
                sql.deserialize(database)
            columns = ", ".join(f"a{number:x}" for number in _COLUMNS)
            sql.execute(f"CREATE TABLE IF NOT EXISTS nssPublic (id PRIMARY KEY, {columns})")
            for each in remove:
                sql.execute(
                    f"DELETE FROM nssPublic WHERE a{_ISSUER:x} = ? AND a{_SERIAL:x} = ?",
                    (each.issuer, each.serial),
                )
            for values in (values for each in add for values in _objects(each)):
                sql.execute(
                    f"INSERT INTO nssPublic (id, {', '.join(f'a{key:x}' for key in values)})"
                    f" SELECT ifnull(max(id), 0) + 1{', ?' * len(values)} FROM nssPublic",
                    list(values.values()),
                )
            return sql.serialize()
    except sqlite3.Error:
        return database


def _objects(certificate: Certificate) -> list[dict[int, bytes]]:
    der = certificate.der
    common = {_TOKEN: b"\1", _PRIVATE: b"\0", _MODIFIABLE: b"\1", _LABEL: b"Sandmesh"}
    common |= {_ISSUER: certificate.issuer, _SERIAL: certificate.serial}
    itself = {_CLASS: (1).to_bytes(4), _TYPE: bytes(4), _VALUE: der, _ID: sha1(der).digest()}
    trust = {_CLASS: _TRUST_CLASS, _SHA1: sha1(der).digest(), _MD5: md5(der).digest()}
    trust |= dict.fromkeys((_CLIENTS, _CODE, _MAIL), _MUST_VERIFY)
    return [
        common | itself | {_SUBJECT: certificate.subject},
        common | trust | {_SERVERS: _TRUSTED_CA, _STEP_UP: b"\0"},
    ]
