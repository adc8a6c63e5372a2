"""Checks what an unmodified SDK would send for a Dockerfile that was saved on Windows."""

import sys
from pathlib import Path

from e2b import Template

CLEAN = "FROM debian:12\nENV A=b\nWORKDIR /app\nRUN echo a \\\n && echo b\nUSER app\nCMD sleep 1\n"


def sent(dockerfile):
    return Template.to_json(Template().from_dockerfile(dockerfile))


path = Path(sys.argv[1], "Dockerfile")
for text in ("\ufeff" + CLEAN, CLEAN.replace("\n", "\r\n")):
    path.write_bytes(text.encode())
    assert sent(text) == sent(str(path)) == sent(CLEAN), text
print("passed")
