"""Runs the command line as `python -m sandmesh`."""

import sys

from sandmesh.cli import main

sys.exit(main())
