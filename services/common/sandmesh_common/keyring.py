"""A service's key file, and sealing with it. The database never holds these keys."""

import hmac
import json
import secrets
from dataclasses import dataclass, field
from pathlib import Path

import structlog
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from sandmesh._text import decode_saved
from sandmesh_common.errors import Reason, ServiceError, StartupError
from sandmesh_common.files import write_atomically

log = structlog.get_logger()

KEY_FILE_VERSION = 1
# A sealed value is this byte, its key's number, a nonce, and AES-256-GCM's output.
SEALED_VERSION = 1
MAX_KEY_NUMBER = 255
NONCE_BYTES = 12
KEY_BYTES = 32


@dataclass(frozen=True)
class Keys:
    """The numbered keys of a key file. Any of them decrypts, and the current one encrypts."""

    current: int
    by_number: dict[int, bytes] = field(repr=False)

    @classmethod
    def generate(cls) -> "Keys":
        return cls(1, {1: secrets.token_bytes(KEY_BYTES)})

    @classmethod
    def read(cls, path: Path) -> "Keys":
        try:
            stored = json.loads(decode_saved(path.read_bytes()))
            if stored["version"] > KEY_FILE_VERSION:
                raise StartupError(
                    f"{path} was written by a newer Sandmesh; upgrade this installation"
                )
            found = {int(number): bytes.fromhex(key) for number, key in stored["keys"].items()}
            if stored["current"] not in found or any(
                len(key) != KEY_BYTES or not 0 <= number <= MAX_KEY_NUMBER
                for number, key in found.items()
            ):
                raise ValueError
            return cls(int(stored["current"]), found)
        except FileNotFoundError:
            raise StartupError(
                f"{path} is missing, and the database cannot be read without it; "
                "restore it from a backup"
            ) from None
        except OSError as error:
            raise StartupError(f"cannot read {path}: {error.strerror}") from None
        except (ValueError, KeyError, TypeError, AttributeError):
            raise StartupError(f"{path} is damaged; restore it from a backup") from None

    def write(self, path: Path) -> None:
        keys = {str(number): key.hex() for number, key in self.by_number.items()}
        stored = {"version": KEY_FILE_VERSION, "current": self.current, "keys": keys}
        write_atomically(path, f"{json.dumps(stored)}\n".encode())


class Keyring:
    """Seals and opens values. It reloads its key file, so keys rotate while the service runs."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._stamp = self._stamp_now()
        self._use(Keys.read(path))

    def _use(self, keys: Keys) -> None:
        ciphers = {number: AESGCM(derive(key, b"seal")) for number, key in keys.by_number.items()}
        # One assignment, since several threads seal.
        self._state = (bytes([SEALED_VERSION, keys.current]), ciphers)

    def _stamp_now(self) -> tuple[int, ...]:
        try:
            status = self.path.stat()
        except OSError:
            return ()
        return status.st_ino, status.st_mtime_ns, status.st_size

    def refresh(self) -> None:
        """Reloads the key file if it has changed. A bad file is logged and ignored."""
        if (stamp := self._stamp_now()) == self._stamp:
            return
        try:
            keys = Keys.read(self.path)
        except StartupError as error:
            log.error("the key file was not reloaded", why=str(error))
        else:
            if self._agrees_with(keys):
                self._use(keys)
                log.info("reloaded the key file", current=keys.current, keys=list(keys.by_number))
            else:
                log.error("the key file was not reloaded", why=f"{self.path} has unrelated keys")
        self._stamp = stamp

    def _agrees_with(self, keys: Keys) -> bool:
        """Whether the keys open what is being sealed now, as after any one step of a rotation."""
        header, ciphers = self._state
        if header[1] not in keys.by_number:
            return False
        nonce = secrets.token_bytes(NONCE_BYTES)
        theirs = AESGCM(derive(keys.by_number[header[1]], b"seal"))
        return theirs.encrypt(nonce, b"", None) == ciphers[header[1]].encrypt(nonce, b"", None)

    @property
    def header(self) -> bytes:
        """How every value that the current key has sealed begins."""
        return self._state[0]

    def seal(self, data: bytes, owner: str) -> bytes:
        """Encrypts `data` with the current key.

        `owner` names the row, so that a value that is moved to another does not open.
        """
        header, ciphers = self._state
        nonce = secrets.token_bytes(NONCE_BYTES)
        return header + nonce + ciphers[header[1]].encrypt(nonce, data, header + owner.encode())

    def open(self, sealed: bytes, owner: str) -> bytes:
        """Decrypts a value that was sealed for `owner`."""
        header, nonce, body = sealed[:2], sealed[2 : 2 + NONCE_BYTES], sealed[2 + NONCE_BYTES :]
        try:
            if header[1] not in self._state[1]:
                self.refresh()
            return self._state[1][header[1]].decrypt(nonce, body, header + owner.encode())
        except (InvalidTag, LookupError, ValueError):
            raise ServiceError(
                Reason.INTERNAL, "the service's key file does not match its database"
            ) from None


def derive(key: bytes, purpose: bytes) -> bytes:
    """Derives a separate key for one purpose."""
    return hmac.digest(key, purpose, "sha256")
