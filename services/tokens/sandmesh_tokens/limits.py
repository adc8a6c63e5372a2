"""The token service's bounds."""

from sandmesh_common.settings.tokens import MAX_TOKEN_SECONDS

# Length is what makes a password hard to guess. The upper bound only limits work.
MIN_PASSWORD_LENGTH = 12
MAX_PASSWORD_LENGTH = 1024
# Each hash holds a core and 19 MiB, and anyone can ask for one by trying to log in.
HASHING_THREADS = 2
MAX_WAITING_HASHES = 32
# Failed logins that cost nothing: from one address, and from all addresses together. The second
# is higher so that a stranger cannot easily lock a user out.
FREE_FAILURES_PER_ADDRESS = 5
FREE_FAILURES_PER_ACCOUNT = 50
# After those, the wait doubles from one second up to this.
MAX_LOGIN_DELAY_SECONDS = 300.0
FORGET_FAILURES_SECONDS = 3600.0
# Anyone can invent account names, so the table of failures is bounded.
MAX_THROTTLED_ACCOUNTS = 100_000

# A login's row outlives its token, since its streams do. Past this, the oldest is revoked.
MAX_LOGINS_PER_USER = 100
# Disabling a project revokes all of these in one transaction.
MAX_USERS_PER_PROJECT = 1000
MAX_API_KEYS_PER_PROJECT = 10_000
MAX_DISPLAY_NAME_LENGTH = 200
# A key's labels travel in its tokens, in a header that gRPC caps at 8 KiB.
MAX_KEY_LABELS = 8
MAX_KEY_LABEL_BYTES = 1024
# Every key in use is sent to every gateway each second.
MAX_SIGNING_KEYS = 32

# Long enough to carry a link from a terminal to a browser, and no longer: terminals keep logs.
TICKET_SECONDS = 600
REQUEST_RETENTION_SECONDS = 24 * 3600
REVOKED_KEY_RETENTION_SECONDS = 30 * 24 * 3600
# Longer than an attachment token's life plus the longest that a gateway may serve with no update,
# so that every gateway that has an open stream receives the revocation that ends it.
SESSION_REVOCATION_SECONDS = 2 * 3600
CREDENTIAL_REVOCATION_SECONDS = MAX_TOKEN_SECONDS + 3600

HEARTBEAT_SECONDS = 1.0
# While a read for a gateway is unanswered, this often it is asked whether the database is away.
OUTAGE_CHECK_SECONDS = 0.25
# A gateway that is stuck must not hold up a revocation; it goes stale and closes instead.
ACKNOWLEDGE_SECONDS = 3.0
REVOCATIONS_PER_MESSAGE = 5000
# An expired key's streams end about this soon.
SWEEP_SECONDS = 1.0
PRUNE_SECONDS = 600.0
# One transaction's share, so that a day's worth of old entries holds up no login.
AUDIT_ENTRIES_PER_PRUNE = 2000
# No index knows a read from a change, so a page without reads is taken from this many entries.
AUDIT_ENTRIES_PER_SEARCH = 5000

# Anyone can make us call the OIDC provider, and each call holds a thread.
MAX_OIDC_CALLS = 4
OIDC_SECONDS = 10.0
MAX_OIDC_ANSWER_BYTES = 1 << 20
OIDC_DISCOVERY_SECONDS = 300.0
OIDC_CLOCK_SKEW_SECONDS = 60
