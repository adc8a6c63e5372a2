"""Keeps a downloaded folder's links inside it, since a harness reads and writes through them."""

import os
import stat
from pathlib import Path


def remove_links_out_of(folder: Path) -> list[Path]:
    """Removes the links that lead out of `folder`, and returns them.

    Its folders become open to their owner, since a guest's modes could hide a link or protect it.
    """
    links, folders = [], [folder] if folder.is_dir() else []
    while folders:
        current = folders.pop()
        if (mode := stat.S_IMODE(current.stat().st_mode)) & stat.S_IRWXU != stat.S_IRWXU:
            current.chmod(mode | stat.S_IRWXU)
        for path in current.iterdir():
            if path.is_symlink():
                links.append(path)
            elif path.is_dir():
                folders.append(path)
    root = os.path.realpath(folder)
    leaving = [link for link in links if not Path(os.path.realpath(link)).is_relative_to(root)]
    for link in leaving:
        link.unlink()
    return leaving
