"""Every benchmark, in the order of a run. It imports none, so that `--help` is quick."""

# The name that selects each: its module, its function, and what it measures.
BENCHMARKS = {
    # These two first, while the services' memory has not yet grown with other rows' work.
    "services": ("commands", "services_at_rest", "the memory of the idle services"),
    "idle": ("commands", "idle", "memory, CPU and a command, with many idle sandboxes"),
    "pool": ("creates", "from_the_pool", "create to first output, from the warm pool"),
    "empty": ("creates", "without_the_pool", "the same with the pool empty"),
    "steady": ("creates", "steadily", "the pool's hit rate under steady load"),
    "burst": ("creates", "at_once", "many creates at once"),
    "docker": ("docker", "first_listing", "create to a first `docker ps`, if that is built"),
    "true": ("commands", "true", "a command in a running sandbox"),
    "shell": ("cells", "shell_call", "a call in a named shell, beside `true`"),
    "cell": ("cells", "cell", "a cell, and a create to a first result, if `interpreter` is built"),
    "e2b-cell": ("cells", "e2b_cell", "a cell through E2B's client, beside the native one"),
    "resume": ("parking", "resume", "resume from pause to first output"),
    "wake": ("parking", "wake", "wake from a local snapshot to first output"),
    "cold": ("parking", "cold_wake", "the same from a cold page cache"),
    "rollback": ("parking", "rollback", "rollback to first output, beside a wake"),
    "suspend": ("parking", "suspend", "suspend, with small and large memory"),
    "fork": ("parking", "fork", "fork, until every child has answered"),
    "working": ("working", "working", "suspend, wake and fork, with data and a history"),
    "memory": ("working", "memory_in_use", "a second suspend, with memory in use"),
    "changes": ("changes", "changes", "listing ten changed files, with and without data"),
    "template": ("room", "template", "the disk that a small template takes"),
    "write": ("room", "sequential_write", "a guest's write, with and without the volume"),
    "streams": ("streams", "streams", "output and files in bulk"),
    "files": ("streams", "small_files", "writing and reading a small file"),
    "floods": ("floods", "floods", "a command beside another project's flood of calls"),
    "up": ("startup", "up", "`sandmesh up`"),
    "help": ("startup", "help_text", "`sandmesh --help`"),
    "egress": ("egress", "egress", "the network policy's decisions; needs curl"),
    "uploads": ("uploads", "uploads", "a suspend's upload; only if named, and needs SeaweedFS"),
}
USUAL = BENCHMARKS.keys() - {"uploads"}
# These start what they need themselves.
WITHOUT_A_STACK = ("egress", "uploads")
