"""The `interpreter` template: `base`, with a Jupyter kernel and the usual data libraries."""

from dataclasses import replace

from sandmesh_guest.assets.base import BASE
from sandmesh_guest.kernels import WARM_UP_LABEL

_LIBRARIES = (
    *("ipykernel", "matplotlib", "matplotlib-inline", "numpy", "pandas"),
    *("bs4", "openpyxl", "pil", "requests", "scipy", "tabulate"),
)
_SETUP = r"""
# So that no sandbox has to list the fonts before its first chart.
su user -c 'python3 -c "import matplotlib.pyplot"'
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
    packages=(*BASE.packages, *(f"python3-{name}" for name in _LIBRARIES)),
    setup=BASE.setup + _SETUP,
    needs_mib=4000,
    memory_mib=1024,
    labels={WARM_UP_LABEL: _WARM_UP},
)
