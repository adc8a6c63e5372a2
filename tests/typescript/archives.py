"""Archives that a hostile guest could send, made by another tar library than the SDK's."""

import tarfile
from pathlib import Path

from tests.templates.images import entry, folder, link, tar_of


def write_archives(target: Path) -> None:
    """Each whose name begins with `unsafe` must be refused. `outside` is beside the download."""
    whole = tar_of([entry("a", "x" * 2000)])
    archives = {
        "unsafe-parent": tar_of([entry("../outside/new", "x")]),
        "unsafe-absolute": tar_of([entry(f"{target}/outside/new", "x")]),
        "unsafe-through-link": tar_of([link("l", "../outside"), entry("l/new", "x")]),
        "unsafe-hard-link": tar_of([link("h", "../outside/kept", tarfile.LNKTYPE)]),
        "unsafe-hard-link-to-link": tar_of(
            [link("l", "../outside/kept"), link("h", "l", tarfile.LNKTYPE)]
        ),
        "unsafe-root": tar_of([link(".", "outside")]),
        "unsafe-orphan": tar_of([entry("missing/new", "x")]),
        "unsafe-huge-header": tar_of([entry("n" * 70_000, "x")]),
        "unsafe-unknown-type": tar_of([entry("a", kind=b"Z")]),
        "unsafe-cut": whole[:1024],
        "unsafe-checksum": b"b" + whole[1:],
        "replaces-links": tar_of(
            [
                link("file", "../outside/kept"),
                entry("file", "new", mode=0o6755),
                link("folder", "../outside"),
                folder("folder", mode=0o700),
                entry("folder/new", "x"),
                entry("device", kind=tarfile.CHRTYPE),
            ]
        ),
        "endless": tar_of(entry("empty", kind=tarfile.FIFOTYPE) for _ in range(10_100)),
    }
    for name, content in archives.items():
        (target / f"{name}.tar").write_bytes(content)
