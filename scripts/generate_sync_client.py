"""Derives the blocking client from the asyncio one. With --check, says whether it is current."""

import re
import subprocess
import sys
from pathlib import Path

PACKAGE = Path(__file__).resolve().parent.parent / "sdk" / "sandmesh"
HAND_WRITTEN = {"__init__.py", "runtime.py", "streams.py"}
HEADER = "# Generated from sandmesh/_async/{name} by scripts/generate. DO NOT EDIT.\n"
REWRITES = (
    (r"^ *@runtime\.opens\n", ""),
    (r"\basync (def|for|with)\b", r"\1"),
    (r"\bruntime\.Opening\[(\w+)\]", r"\1"),
    (r"\bawait ", ""),
    (r"\bAsyncGenerator\[(.+?), None\]", r"Generator[\1, None, None]"),
    (r"\bAsync(?=[A-Z])", ""),
    (r"\b__a(enter|exit|iter)__\b", r"__\1__"),
    (r"\banext\(", "next("),
    (r"\bAbstractAsyncContextManager\b", "AbstractContextManager"),
    (r"\basynccontextmanager\b", "contextmanager"),
    (r"\bsandmesh\._async\b", "sandmesh._sync"),
)


def derive(source: Path, target: Path) -> str:
    text = source.read_text()
    for pattern, replacement in REWRITES:
        text = re.sub(pattern, replacement, text, flags=re.MULTILINE)
    text = HEADER.format(name=source.name) + text
    for step in (["check", "--select=I,F401", "--fix"], ["format"]):
        command = [sys.executable, "-m", "ruff", *step, "--quiet", f"--stdin-filename={target}"]
        text = subprocess.check_output(command, input=text, text=True)
    return text


def main() -> int:
    stale = []
    for source in sorted((PACKAGE / "_async").glob("*.py")):
        target = PACKAGE / "_sync" / source.name
        if source.name in HAND_WRITTEN:
            continue
        text = derive(source, target)
        if target.exists() and target.read_text() == text:
            continue
        if "--check" in sys.argv:
            stale.append(target.name)
        else:
            target.write_text(text)
    if stale:
        print(f"sandmesh/_sync is stale ({', '.join(stale)}): run scripts/generate")
    return 1 if stale else 0


if __name__ == "__main__":
    sys.exit(main())
