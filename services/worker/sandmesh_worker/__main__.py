"""Runs the worker, or with `--teardown` removes what a stopped one left."""

import argparse

from sandmesh_common.imports import quick_imports

with quick_imports():
    from sandmesh_common.service_main import run_service
    from sandmesh_common.settings.services import WorkerServiceSettings
    from sandmesh_worker.service import serve, tear_down

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m sandmesh_worker")
    parser.add_argument(
        "--teardown",
        action="store_true",
        help="end the VMs and remove the slots that a stopped worker left",
    )
    run_service(
        "worker", WorkerServiceSettings, tear_down if parser.parse_args().teardown else serve
    )
