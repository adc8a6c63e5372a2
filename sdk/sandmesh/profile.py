"""The local profile: where a stack is, and the key for it. `sandmesh up` writes it."""

import os
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from sandmesh._text import decode_saved
from sandmesh._toml import parse_toml
from sandmesh.errors import ConfigurationError

VERSION = 1
FILE_NAME = "profile.toml"
_KEYS = ("url", "data_url", "api_key", "tls_name")


@dataclass(frozen=True)
class Profile:
    """A stack's management and data-plane URLs, and an API key for it."""

    url: str
    data_url: str
    api_key: str = field(repr=False)
    tls_name: str = ""
    """The name in the stack's certificate, if that is not for the URLs' own hosts."""
    roots: str = field(default="", repr=False)
    """The certificates to trust for an `https` URL, which are kept in `roots_path`."""
    e2b_domain: str = field(default="", compare=False)
    """The stack's `E2B_DOMAIN`, if it has one."""
    e2b_root: str = field(default="", repr=False, compare=False)
    """The CA of that domain, if it is under `localhost`."""

    def to_toml(self) -> str:
        # Earlier clients refuse a key that they do not know.
        keys = [key for key in _KEYS if key != "tls_name" or self.tls_name]
        lines = [f"{key} = {_quote(getattr(self, key))}\n" for key in keys]
        return f"version = {VERSION}\n{''.join(lines)}"

    def files(self, path: Path) -> dict[Path, str]:
        """The text of each file that holds a profile at `path`, in the order to write them."""
        roots = {roots_path(path): self.roots} if self.roots else {}
        return roots | {
            _e2b_path(path): f"{self.e2b_domain}\n{self.e2b_root}",
            path: self.to_toml(),
        }

    @classmethod
    def from_toml(cls, text: str) -> "Profile":
        """Parses a profile. Raises `ValueError` with what is wrong."""
        table = {key.lower().replace("-", "_"): value for key, value in parse_toml(text).items()}
        version = str(table.pop("version", VERSION))
        if version != str(VERSION):
            raise ValueError(f"its version is {version}, and this client reads {VERSION}; upgrade")
        table = {"data_url": "", "tls_name": ""} | table
        if unknown := table.keys() - set(_KEYS):
            raise ValueError(f"{min(unknown)!r} is not one of its keys ({', '.join(_KEYS)})")
        for key in _KEYS:
            if not isinstance(table.get(key), str):
                raise ValueError(f"{key!r} is missing or is not a string")
        return cls(*(table[key].strip() for key in _KEYS))


def profile_path(
    user_home: Path | None = None, environment: Mapping[str, str] = os.environ
) -> Path:
    """Returns the profile's path: in `SANDMESH_HOME` if that is set, else under the user's home."""
    if stack_home := environment.get("SANDMESH_HOME", "").strip():
        return Path(stack_home).expanduser() / FILE_NAME
    return (user_home or Path(os.path.expanduser("~"))) / ".config" / "sandmesh" / FILE_NAME


def roots_path(profile: Path) -> Path:
    return profile.with_suffix(".crt")


def _e2b_path(profile: Path) -> Path:
    """A file with the domain on its first line, and then its CA."""
    return profile.with_suffix(".e2b")


def load_profile(path: Path | None = None) -> Profile | None:
    """Reads the profile. Returns `None` if there is no such file."""
    path = path or profile_path()
    try:
        profile = Profile.from_toml(decode_saved(path.read_bytes()))
        if _e2b_path(path).exists():
            domain, _, root = decode_saved(_e2b_path(path).read_bytes()).partition("\n")
            profile = replace(profile, e2b_domain=domain.strip(), e2b_root=root)
        if profile.url.startswith("https:") and roots_path(path).exists():
            return replace(profile, roots=decode_saved(roots_path(path).read_bytes()))
        return profile
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise ConfigurationError(f"cannot read the profile {path}: {error.strerror}") from None
    except ValueError as error:
        raise ConfigurationError(f"cannot use the profile {path}: {error}") from None


def save_profile(profile: Profile, path: Path | None = None) -> Path:
    """Writes the profile as the current user, making its folder if need be."""
    path = path or profile_path()
    for each, text in profile.files(path).items():
        write_private(each, text)
    return path


def write_private(path: Path, text: str) -> None:
    """Replaces `path` atomically, with mode 0600."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    descriptor, temporary = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
    try:
        with open(descriptor, "w", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(descriptor)
        os.replace(temporary, path)
    finally:
        Path(temporary).unlink(missing_ok=True)


def _quote(text: str) -> str:
    safe = (c if c.isprintable() and c not in '"\\' else f"\\U{ord(c):08x}" for c in text)
    return f'"{"".join(safe)}"'
