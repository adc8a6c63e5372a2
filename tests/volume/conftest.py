import pytest

from tests.support.host_disk import host_disk
from tests.volume.homes import Home


@pytest.fixture
def home(request, tmp_path):
    """A home on an ext4 of 1 GiB, or of the size that the test gives as a parameter."""
    (tmp_path / "home").mkdir()
    with host_disk(tmp_path / "home", getattr(request, "param", "1G")) as disk:
        made = Home(disk)
        try:
            yield made
        finally:
            made.close()
