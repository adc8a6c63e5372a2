"""Bounds on templates, builds and uploads."""

from sandmesh_controller.limits import DAY, HOUR

# As many as a project may have by default. Each create reads the list while it is enforced.
MAX_LISTED_DIGESTS = 10_000
MAX_TAG_LENGTH = 128
# That one build or one call gives a template.
MAX_NEW_NAMES = 64
# A digest that has lost its name stays usable this long, so that a bad build can be undone.
UNNAMED_SECONDS = DAY

# Long enough for thousands of images to take their turns.
MAX_QUEUED_SECONDS = DAY
# Queued builds that one transaction starts or fails, so that requests can run in between.
QUEUE_BATCH = 32
# A request without an id is taken for a repeat this long after its build has ended.
REPEAT_SECONDS = 60.0
DEFAULT_BUILD_SECONDS = HOUR
MAX_BUILD_SECONDS = 12 * HOUR
# As long as a worker keeps a build's log.
BUILD_RETENTION_SECONDS = 7 * DAY
DEFAULT_READY_SECONDS = 60.0
# A create in a new shape waits for the start command, within the time of one order.
MAX_READY_SECONDS = 240.0
MAX_REGISTRY_LOGINS = 16
# Some registries' passwords are long tokens.
MAX_LOGIN_LENGTH = 16 << 10
# They wait in the build's row, and all of its output is searched for each.
MAX_BUILD_SECRETS = 64
MAX_BUILD_SECRET_BYTES = 512 << 10
MAX_BUILD_SECRET_ID_LENGTH = 300
MAX_READY_PATH_LENGTH = 1024
MAX_START_BYTES = 32 << 10

UPLOAD_SECONDS = HOUR
# Of a project. At the limit, each new one has them all read, to evict the least recently used.
MAX_KEYED_UPLOADS = 2000
# Their keys and sizes are one argument of the worker's tar check.
MAX_CONTEXT_PARTS = 500
# A client packs its files between getting a URL and using it.
UPLOAD_TOKEN_SECONDS = 30 * 60
# With base64, it still fits in one request.
MAX_UPLOAD_PIECE_BYTES = 2 << 20
# In the database, a smaller piece is joined to the next, so that rows cost little beside the data.
MIN_STORED_PIECE_BYTES = 16 << 10
SEND_PIECE_BYTES = 1 << 20
# From the database, in one statement, which has a timeout.
PIECES_REMOVED_AT_ONCE = 32

# Deadlines of builds are this precise.
POLL_SECONDS = 1.0
SWEEP_SECONDS = 60.0
# Between a build's end on its worker and here, its log answers at once and has nothing.
LOG_PAUSE_SECONDS = 0.05
