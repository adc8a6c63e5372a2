"""Generates the Python stubs from `protos/`. With `--check`, only says whether they are current."""

import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PROTOS = ROOT / "protos"
# Each generated package, and the source folder that it belongs in.
PACKAGES = {
    "sandmesh/v1": "sdk",
    "sandmesh_common/internal/v1": "services/common",
    "sandmesh_guest/v1": "guest",
}
GOOGLE_PROTOS = {
    "google/api/annotations.proto": "google/api/annotations.proto",
    "google/api/field_behavior.proto": "google/api/field_behavior.proto",
    "google/api/http.proto": "google/api/http.proto",
    "google/api/httpbody.proto": "google/api/httpbody.proto",
    "google/api/client.proto": "google/api/client.proto",
    "google/api/launch_stage.proto": "google/api/launch_stage.proto",
    "google/longrunning/operations.proto": "google/longrunning/operations_proto.proto",
    "google/rpc/status.proto": "google/rpc/status.proto",
}


def copy_google_protos(target: Path) -> None:
    """Lays out the imported Google definitions, from the installed package that implements them."""
    for name, installed in GOOGLE_PROTOS.items():
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(Path(sysconfig.get_path("purelib")) / installed, target / name)


def generate(scratch: Path) -> dict[Path, bytes]:
    imports, output = scratch / "imports", scratch / "output"
    copy_google_protos(imports)
    output.mkdir()
    plugins = Path(sysconfig.get_path("scripts"))
    protoc = [sys.executable, "-m", "grpc_tools.protoc", f"-I{PROTOS}", f"-I{imports}"]
    sources = sorted(PROTOS.rglob("*.proto"))
    with_services = [path for path in sources if "\nservice " in path.read_text()]
    for generators, paths in (
        (("python", "mypy"), sources),
        (("grpc_python", "mypy_grpc"), with_services),
    ):
        typed = generators[1]
        options = [
            f"--{generators[0]}_out={output}",
            f"--plugin=protoc-gen-{typed}={plugins / f'protoc-gen-{typed}'}",
            f"--{typed}_out=quiet:{output}",
        ]
        if paths and subprocess.run([*protoc, *options, *map(str, paths)]).returncode:
            sys.exit("protoc failed")
    files = {}
    for package, folder in PACKAGES.items():
        for parent in (Path(package), *Path(package).parents[:-2]):
            marker = ROOT / folder / parent / "__init__.py"
            files[marker] = marker.read_bytes() if marker.exists() else b""
        for path in (output / package).glob("*.py*"):
            content = path.read_bytes()
            if path.suffix == ".pyi":
                # The installed package types this module under another name.
                content = content.replace(
                    b"from google.longrunning import operations_pb2 as",
                    b"from google.longrunning import operations_proto_pb2 as",
                )
            files[ROOT / folder / package / path.name] = content
    return files


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        wanted = generate(Path(scratch))
    present = {
        path: path.read_bytes()
        for package, folder in PACKAGES.items()
        for path in (*(ROOT / folder / package).glob("*.py*"), *filter(Path.exists, wanted))
    }
    stale = sorted(path for path in wanted | present if wanted.get(path) != present.get(path))
    if "--check" in sys.argv[1:]:
        if stale:
            names = ", ".join(str(path.relative_to(ROOT)) for path in stale)
            sys.exit(f"stale stubs ({names}); run scripts/generate")
        return
    for path in stale:
        if path in wanted:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(wanted[path])
        else:
            path.unlink()


if __name__ == "__main__":
    main()
