"""The modes of `--chmod`: octal, or symbolic as in `u=rwX,go=rX`."""

import functools
import re

# Each clause is applied to every file.
_MAX_MODE_LENGTH = 100
_OCTAL = re.compile(r"0*[0-7]{1,4}")
_CLAUSE = re.compile(r"([ugoa]*)((?:[-+=](?:[ugo]|[rwxXst]*))+)")
_WHOSE = {"u": 0o4700, "g": 0o2070, "o": 0o1007}
_BITS = {"r": 0o444, "w": 0o222, "x": 0o111, "s": 0o6000, "t": 0o1000}
_SHIFTS = {"u": 6, "g": 3, "o": 0}


def check_mode(text: str) -> None:
    if len(text) > _MAX_MODE_LENGTH or not (
        _OCTAL.fullmatch(text) or all(map(_CLAUSE.fullmatch, text.split(",")))
    ):
        raise ValueError(f"--chmod needs a mode such as 755 or u+x, not {text[:40]!r}")


@functools.lru_cache(maxsize=256)
def changed_mode(mode: int, text: str, *, is_folder: bool) -> int:
    """What `chmod` makes of `mode`, with no umask."""
    if _OCTAL.fullmatch(text):
        return int(text, 8)
    for whose, actions in _CLAUSE.findall(text):
        mask = sum(_WHOSE[who] for who in set(whose)) if whose and "a" not in whose else 0o7777
        for operator, letters in re.findall(r"([-+=])(\w*)", actions):
            if letters in _SHIFTS:
                bits = (mode >> _SHIFTS[letters] & 7) * 0o111
            else:
                letters = letters.replace("X", "x" if is_folder or mode & 0o111 else "")
                bits = sum(_BITS[letter] for letter in set(letters))
            kept = mode & ~mask if operator == "=" else mode
            mode = kept & ~(bits & mask) if operator == "-" else kept | bits & mask
    return mode
