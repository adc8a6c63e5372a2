"""The `interpreter` template: `base`, with a Jupyter kernel and the usual data libraries.

`code-interpreter-v1` is the same disk, with the defaults that programs for E2B expect.
"""

from dataclasses import replace

from sandmesh_guest.assets.base import BASE
from sandmesh_guest.kernels import RESULTS_VARIABLE, USER_VARIABLE, WARM_UP_LABEL

_LIBRARIES = (
    *("ipykernel", "matplotlib", "matplotlib-inline", "numpy", "pandas"),
    *("nltk", "plotly", "scipy", "seaborn", "sklearn", "sympy", "xarray"),
    *("bs4", "docx", "imageio", "lxml", "openpyxl", "pil", "tabulate", "xlrd", "yaml"),
    *("aiohttp", "pytest", "requests"),
)
_SETUP = r"""
# So that no sandbox has to list the fonts before its first chart.
for name in root user; do su $name -c 'python3 -c "import matplotlib.pyplot"'; done
# Without this file, pip as root refuses to install a newer version of a library of Debian's.
for package in /usr/lib/python3/dist-packages/*.dist-info; do touch "$package/RECORD"; done
"""
# It loads what a first table, chart and error need.
_WARM_UP = """\
import numpy, pandas, matplotlib.pyplot
table = pandas.DataFrame({"x": numpy.random.rand(3)})
display(table.describe())
table.plot(title="x")
1 / 0
"""

INTERPRETER = replace(
    BASE,
    name="interpreter",
    packages=(*BASE.packages, "esbuild", *(f"python3-{name}" for name in _LIBRARIES)),
    setup=BASE.setup + _SETUP,
    needs_mib=5000,
    memory_mib=1024,
    labels={WARM_UP_LABEL: _WARM_UP},
)
E2B_INTERPRETER = replace(
    INTERPRETER,
    name="code-interpreter-v1",
    disk_of=INTERPRETER.name,
    env={**INTERPRETER.env, USER_VARIABLE: "root", RESULTS_VARIABLE: "e2b"},
)
