"""The bounds on HTTP to a sandbox's ports."""

# As many as a worker opens into one guest. This also bounds those that wait for a wake.
MAX_TUNNELS_PER_SANDBOX = 128
# Servers close an unused connection after as little as two seconds. We must be first, or a request
# could be sent on one that is closing.
POOL_IDLE_SECONDS = 1
# A request or WebSocket on which nothing moves. It holds one of the sandbox's connections.
STREAM_IDLE_SECONDS = 3600
# What is read at once, and what Envoy holds in each of its buffers for one connection.
CHUNK_BYTES = 64 << 10
# The guest chooses its response's headers.
MAX_RESPONSE_HEADER_KIB = 60
MAX_RESPONSE_HEADERS = 100
# How long a server has to end its side after Envoy has, before the connection is reset.
LINGER_SECONDS = 2.0
# A preview's token is replaced this long before it expires.
TOKEN_MARGIN_SECONDS = 1.0
# Tables that visitors can fill. The least recently used entry is evicted.
MAX_CACHED_PREVIEWS = 10_000
MAX_GRANTS = 50_000
