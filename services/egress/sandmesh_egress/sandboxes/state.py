"""What outlives this process: each slot's record, and the state that travels in a snapshot."""

import base64
import contextlib
import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import structlog
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from sandmesh_common.errors import Reason, ServiceError, StartupError
from sandmesh_common.files import write_atomically
from sandmesh_common.internal.v1.egress_pb2 import EnforceRequest
from sandmesh_common.settings.base import StackSettings
from sandmesh_egress import limits
from sandmesh_egress.sandboxes.journal import Journal, NewerFormatError
from sandmesh_egress.sandboxes.pins import Pins, Record, decode_record, encode_record
from sandmesh_egress.sandboxes.wildcards import Use, decode_use

log = structlog.get_logger()

EXPORT_VERSION = 1
_KEY_BYTES, _NONCE_BYTES = 32, 12


def node_folder(settings: StackSettings) -> Path:
    """The folder for records of the kernel's state. Like that state, it ends with a reboot."""
    return settings.run_dir / "egress-slots"


@dataclass(frozen=True)
class SavedSlot:
    """A slot's record, as an earlier process left it."""

    request: EnforceRequest
    interface_index: int
    pins: list[Record]


class SlotRecords:
    """One journal for each slot: its sealed request, then its pins as they are made.

    The key is in the home and the records are not, so neither a copy of the home nor one of the
    run folder holds a secret.
    """

    def __init__(self, settings: StackSettings) -> None:
        self._folder = settings.make_run_dir(node_folder(settings).name, mode=0o700)
        key = settings.make_state_dir("egress") / "slots.key"
        if not key.exists() or key.stat().st_size != _KEY_BYTES:
            write_atomically(key, os.urandom(_KEY_BYTES))
        self._cipher = AESGCM(key.read_bytes())
        self._open: dict[int, tuple[Journal, object]] = {}

    def load(self) -> Iterator[SavedSlot]:
        for path in sorted(self._folder.iterdir()):
            if not re.fullmatch(r"[0-9]+", path.name):
                continue
            try:
                head, *pins = Journal(path).read()
                sealed = base64.b64decode(head["request"])
                request = self._cipher.decrypt(
                    sealed[:_NONCE_BYTES], sealed[_NONCE_BYTES:], path.name.encode()
                )
                saved = SavedSlot(
                    EnforceRequest.FromString(request),
                    int(head["interface_index"]),
                    [decode_record(pin) for pin in pins],
                )
            except NewerFormatError as error:
                raise StartupError(str(error)) from None
            except (InvalidTag, KeyError, TypeError, ValueError):
                log.warning("a slot's record is unreadable; it stays closed", slot=path.name)
                path.unlink()
            else:
                yield saved

    def save(self, request: EnforceRequest, interface_index: int, pins: Pins) -> None:
        name, nonce = str(request.slot.index), os.urandom(_NONCE_BYTES)
        sealed = nonce + self._cipher.encrypt(nonce, request.SerializeToString(), name.encode())
        head = {"interface_index": interface_index, "request": base64.b64encode(sealed).decode()}
        self._open[request.slot.index] = Journal(self._folder / name), head
        self.save_pins(request.slot.index, pins)

    def save_pins(self, index: int, pins: Pins) -> None:
        journal, head = self._open[index]
        if not journal.rewrite([head, *map(encode_record, pins.records())]):
            # A restart must not bring back an older policy. Without a record, the slot closes.
            journal.remove()

    def add_pin(self, index: int, pins: Pins, name: str) -> None:
        journal, _ = self._open[index]
        if journal.needs_rewrite(len(pins)):
            self.save_pins(index, pins)
        else:
            journal.append(encode_record(pins.record(name)))

    def remove(self, index: int) -> None:
        self._open.pop(index, None)
        (self._folder / str(index)).unlink(missing_ok=True)


@dataclass(frozen=True)
class ExportedState:
    """A sandbox's pins, log and count of names, as a snapshot carries them."""

    sandbox_id: str = ""
    pins: list[Record] = field(default_factory=list)
    log: list[str] = field(default_factory=list)
    # Those that count against the cap on wildcards. Release 0.1.0 saved none.
    names: list[Use] = field(default_factory=list)

    def encode(self, now: float) -> bytes:
        """Encodes as JSON. Pins carry their time left, so that none lapses during a suspend."""
        state = {
            "version": EXPORT_VERSION,
            "sandbox_id": self.sandbox_id,
            "pins": [encode_record(pin, now) for pin in self.pins],
            "log": self.log,
            "names": self.names,
        }
        return json.dumps(state, separators=(",", ":")).encode()

    @classmethod
    def decode(cls, data: bytes, now: float) -> "ExportedState":
        if not data:
            return cls()
        with contextlib.suppress(KeyError, TypeError, ValueError, RecursionError):
            state = json.loads(data[: limits.MAX_STATE_BYTES])
            if state["version"] > EXPORT_VERSION:
                raise ServiceError(
                    Reason.SNAPSHOT_INCOMPATIBLE,
                    "the snapshot's network state is from a newer Sandmesh; upgrade this node",
                )
            pins = [decode_record(pin, now) for pin in state["pins"]]
            names = [decode_use(use) for use in state.get("names", ())]
            return cls(state["sandbox_id"], pins, list(state["log"]), names)
        raise ServiceError(Reason.SNAPSHOT_CORRUPT, "the snapshot's network state is damaged")
