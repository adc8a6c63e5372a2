"""`python -m sandmesh_egress`."""

import argparse

from sandmesh_common.imports import quick_imports

with quick_imports():
    from sandmesh_common.service_main import run_service
    from sandmesh_common.settings.services import EgressServiceSettings
    from sandmesh_egress.service import main, remove_all

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m sandmesh_egress")
    parser.add_argument(
        "--remove-all",
        action="store_true",
        help="instead of serving, remove the firewall rules that a stopped service left",
    )
    run_service(
        "egress", EgressServiceSettings, remove_all if parser.parse_args().remove_all else main
    )
