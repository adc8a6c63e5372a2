"""The worker erases what a guest lists as unused, and refuses a list that makes no sense."""

import pytest

from sandmesh_common.errors import ServiceError
from sandmesh_guest.unused import RANGE
from sandmesh_worker.templates.scrubbing import erase

SIZE = 16384


@pytest.fixture
def disk(tmp_path):
    (tmp_path / "disk").write_bytes(b"x" * SIZE)
    return tmp_path / "disk"


def test_exactly_the_listed_bytes_are_erased(disk):
    erase(disk, RANGE.pack(256, 256) + RANGE.pack(8192, 8192))
    assert disk.read_bytes() == b"x" * 256 + bytes(256) + b"x" * 7680 + bytes(8192)


@pytest.mark.parametrize(
    "listing",
    [
        b"",
        RANGE.pack(0, 1)[:-1],
        RANGE.pack(0, 0),
        RANGE.pack(0, SIZE + 1),
        RANGE.pack(1 << 63, 1 << 63),
        RANGE.pack(0, 512) * 2,
    ],
    ids=["empty", "cut", "no-length", "too-long", "huge", "repeated"],
)
def test_a_malformed_list_fails_the_build(disk, listing):
    with pytest.raises(ServiceError, match="list of unused blocks"):
        erase(disk, listing)
    assert disk.stat().st_size == SIZE
