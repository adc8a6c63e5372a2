"""Where the E2B API is served."""

from pathlib import Path

from sandmesh_gateway.methods import Plane

PREFIX = "/e2b"
BUILD_FILES_PATH = f"{PREFIX}/build-files"
SANDBOX_HEADER = "e2b-sandbox-id"


def socket(folder: Path, plane: Plane) -> Path:
    return folder / f"{plane}-e2b.sock"
