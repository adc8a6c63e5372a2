"""Generates the TypeScript SDK's stubs. With `--check`, only says whether they are current."""

import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from scripts.generate_stubs import PROTOS, ROOT, copy_google_protos

TARGET = ROOT / "sdk/typescript/src/gen"
PLUGIN = ROOT / "node_modules/.bin/protoc-gen-es"
# No proto imports it, but every error carries its messages.
ERROR_DETAILS = "google/rpc/error_details.proto"


def read_tree(folder: Path) -> dict[Path, bytes]:
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*.ts")}


def generate(scratch: Path) -> Path:
    imports, output = scratch / "imports", scratch / "output"
    copy_google_protos(imports)
    shutil.copyfile(Path(sysconfig.get_path("purelib")) / ERROR_DETAILS, imports / ERROR_DETAILS)
    output.mkdir()
    command = [
        *(sys.executable, "-m", "grpc_tools.protoc", f"-I{PROTOS}", f"-I{imports}"),
        f"--plugin=protoc-gen-es={PLUGIN}",
        f"--es_out=target=ts,import_extension=js:{output}",
        *map(str, sorted([*PROTOS.glob("sandmesh/v1/*.proto"), *imports.rglob("*.proto")])),
    ]
    # The plugin needs a newer Node than the SDK does.
    path = f"{ROOT / '.tools/bin'}{os.pathsep}{os.environ['PATH']}"
    if subprocess.run(command, env=os.environ | {"PATH": path}).returncode:
        sys.exit("protoc failed; if it lacks protoc-gen-es, run scripts/setup")
    return output


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        output = generate(Path(scratch))
        if read_tree(output) == read_tree(TARGET):
            return
        if "--check" in sys.argv[1:]:
            sys.exit(f"stale stubs in {TARGET.relative_to(ROOT)}; run scripts/generate")
        shutil.rmtree(TARGET, ignore_errors=True)
        shutil.copytree(output, TARGET)


if __name__ == "__main__":
    main()
