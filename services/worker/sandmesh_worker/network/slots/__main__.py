"""Removes the slots of a stack whose VMs have ended, with `--remove-all`."""

import argparse

from sandmesh_common.service_main import run_service
from sandmesh_common.settings.services import WorkerServiceSettings
from sandmesh_worker.network.slots import remove_all

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m sandmesh_worker.network.slots")
    parser.add_argument(
        "--remove-all",
        action="store_true",
        required=True,
        help="remove every network slot of the stack in SANDMESH_HOME",
    )
    parser.parse_args()
    run_service("slots", WorkerServiceSettings, remove_all)
