"""`python -m sandmesh_tokens`."""

from functools import partial
from pathlib import Path

from sandmesh_common.imports import quick_imports

with quick_imports():
    from sandmesh_common import db_admin
    from sandmesh_common.service_main import run_service
    from sandmesh_common.settings.services import TokenServiceSettings
    from sandmesh_tokens import bootstrap
    from sandmesh_tokens.db import schema
    from sandmesh_tokens.service import main

if __name__ == "__main__":
    parser = db_admin.new_parser("tokens")
    parser.add_argument("--bootstrap", type=Path, metavar="PASSWORD_FILE", help="only add an admin")
    parser.add_argument("--api-key-file", type=Path, help="with --bootstrap: the first API key")
    parser.add_argument("--reset", action="store_true", help="with --bootstrap: replace both")
    given = parser.parse_args()
    db_admin.exit_after_job(given, "tokens", schema.MIGRATIONS, schema.SEALED)
    if given.bootstrap:
        files = {"password_file": given.bootstrap, "api_key_file": given.api_key_file}
        run_service(
            "tokens",
            TokenServiceSettings,
            partial(bootstrap.bootstrap, **files, reset=given.reset),
            job=True,
        )
    run_service("tokens", TokenServiceSettings, main)
