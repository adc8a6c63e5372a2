"""The programs that run cells. The agent copies one into the guest, for the image to run.

A kernel prints `done-0 0` when it is ready. Then each line of its input is `N PATH`, which asks for
one cell. `PATH` is a JSON file, and `PATH.0`, `PATH.1` and `PATH.2` are pipes for the cell's
stdout, stderr and records. When the cell ends the kernel prints `done-N STATUS`.

A record is a line of fields with tabs between them. All but the first are in base64:

    display NOTE MIME DATA [MIME DATA]...
    value   NOTE MIME DATA [MIME DATA]...
    end     COUNT [NAME VALUE TRACEBACK]

A kernel keeps to the limits below, so that it can say what it cut. The worker does not rely on it.
"""

# All the data of one result, which must fit in a gRPC message.
MAX_RESULT_BYTES = 3 << 20
# Plain text is cut here. So are an error's value and its traceback.
MAX_TEXT_BYTES = 256 << 10
# An error's value with E2B's results: smolagents returns an agent's answer in one, even an image.
MAX_LONG_VALUE_BYTES = 2 << 20
MAX_MIME_TYPES = 16
# What one cell displays. Its value and its error come on top.
MAX_DISPLAYS = 256
MAX_DISPLAYED_BYTES = 24 << 20

# A template's label. Its value is a Python cell that runs before the boot snapshot is taken.
WARM_UP_LABEL = "sandmesh.warm-up"
# Variables of a template or a sandbox. The first names the user of a context that names none. With
# the second set to `e2b`, a Python kernel loads `e2b_results.py`.
USER_VARIABLE = "SANDMESH_CELL_USER"
RESULTS_VARIABLE = "SANDMESH_CELL_RESULTS"
