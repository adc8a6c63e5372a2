"""The records that calls take and return: frozen dataclasses, with the API's field names.

An enum is its name in lower case, without its prefix. A duration is a number of seconds.
"""

# ruff: noqa: F403

from sandmesh.records.accounts import *
from sandmesh.records.cells import *
from sandmesh.records.changes import *
from sandmesh.records.network import *
from sandmesh.records.processes import *
from sandmesh.records.reports import *
from sandmesh.records.sandboxes import *
from sandmesh.records.templates import *
from sandmesh.records.workers import *
