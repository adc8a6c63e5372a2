"""The SDK as a user gets it: packed by npm, and installed in a project outside the checkout."""

import json
import os
import shutil
import subprocess
from collections.abc import Mapping
from pathlib import Path

from tests.support.programs import ROOT, SEARCH_PATH, program

SDK = ROOT / "sdk/typescript"
TOOLS = ROOT / "node_modules/.bin"
OLDEST_NODE = 20


def run(
    *argv: object, cwd: Path, env: Mapping[str, str] | None = None, timeout: float = 280
) -> subprocess.CompletedProcess[str]:
    """Runs a program, by default with the checkout's own Node first, and fails if it does."""
    result = subprocess.run(
        [*map(str, argv)],
        cwd=cwd,
        env=os.environ | {"PATH": SEARCH_PATH} if env is None else env,
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result


def oldest_node() -> str:
    """The path of the oldest Node that the SDK supports."""
    for folder in [ROOT / f".tools/node{OLDEST_NODE}/bin", *os.get_exec_path()]:
        node = Path(folder, "node")
        if node.exists() and run(node, "-v", cwd=ROOT).stdout.startswith(f"v{OLDEST_NODE}."):
            return str(node)
    raise AssertionError(f"Node {OLDEST_NODE} is missing; put one on the PATH")


def install(project: Path) -> None:
    """Makes `project` an npm project that has the packed SDK."""
    packed = run(program("npm"), "pack", "--json", "--pack-destination", project, cwd=SDK)
    tarball = next(project.glob("sandmesh-*.tgz"))
    assert tarball.name in packed.stdout
    (project / "package.json").write_text('{"type": "module"}')
    # Tests have no registry. npm keeps those of these that the tarball asks for, and no others.
    listing = ("ls", "--workspace", SDK, "--omit=dev", "--all", "--parseable")
    for folder in map(Path, run(program("npm"), *listing, cwd=ROOT).stdout.splitlines()):
        if folder.is_relative_to(ROOT / "node_modules") and not folder.is_symlink():
            shutil.copytree(folder, project / folder.relative_to(ROOT), dirs_exist_ok=True)
    # It would fetch a package again whose commands are not linked.
    run(program("npm"), "rebuild", "--ignore-scripts", cwd=project)
    npm = Path(program("npm")).resolve()
    options = ("--offline", "--engine-strict", "--ignore-scripts", "--no-audit", "--no-fund")
    run(oldest_node(), npm, "install", *options, tarball, cwd=project)


def compile_typescript(project: Path, *files: object, **options: object) -> str:
    """Compiles with strict `tsc`, and returns the files that it read."""
    defaults = {"strict": True, "target": "es2022", "module": "node16", "types": ["node"]}
    config = {"compilerOptions": defaults | options, "files": [*map(str, files)]}
    (project / "tsconfig.json").write_text(json.dumps(config))
    return run(TOOLS / "tsc", "--listFiles", cwd=project).stdout
