"""A downloaded folder's links stay inside it."""

import contextlib
import os
import tempfile
from pathlib import Path

import pytest

from sandmesh.providers.links import remove_links_out_of

NOBODY = 65534


@contextlib.contextmanager
def without_roots_permissions():
    before = os.geteuid()
    os.seteuid(before or NOBODY)
    try:
        yield
    finally:
        os.seteuid(before)


@pytest.mark.parametrize("mode", [0o755, 0o555, 0o311, 0])
def test_a_link_that_leads_out_is_removed_whatever_its_folders_mode(mode):
    with without_roots_permissions(), tempfile.TemporaryDirectory() as name:
        inner = Path(name, "logs/inner")
        inner.mkdir(parents=True)
        for link, target in {"in": "..", "out": "../..", "by-way-of": "out/x"}.items():
            (inner / link).symlink_to(target)
        for folder in (inner, inner.parent):
            folder.chmod(mode)
        assert sorted(remove_links_out_of(inner.parent)) == [inner / "by-way-of", inner / "out"]
        assert os.listdir(inner) == ["in"]
