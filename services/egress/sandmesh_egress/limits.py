"""The bounds of the resolver, the firewall and the log. The rates themselves are settings."""

# A sandbox may spend this many seconds' worth of a rate at once, as a package manager does.
BURST_SECONDS = 3

# The guest chooses what is logged, so it must not choose how much is kept. Allowed and denied
# entries are counted apart, so that a busy download cannot push a denial out.
MAX_LOG_ENTRIES = 1000
MAX_LOG_TEXT = 256
# Identical decisions within this time share an entry, such as a name's A and AAAA lookups.
LOG_MERGE_SECONDS = 10.0
# A failed handshake, or a wrong protocol, is known only from Envoy's log, sent each 0.1 s.
LATE_VERDICT_SECONDS = 0.15
LATE_VERDICT_POLL_SECONDS = 0.005
# Packets a second that the kernel logs for one sandbox, of allowed and of refused ones each.
PACKET_LOG_RATE = 50
# Logged packets read in one event loop callback, and before a log is read or a policy changes.
PACKETS_PER_CALLBACK = 64
PACKETS_PER_DRAIN = 10_000
# Holds every sandbox's burst while the service is busy, so that a flood drops no neighbour's.
SOCKET_BUFFER_BYTES = 8 << 20

# Each distinct name under a wildcard reaches that domain's name servers, and so can carry data
# out. This many are looked up in each window; names that are already pinned do not count.
MAX_WILDCARD_NAMES = 256
WILDCARD_WINDOW_SECONDS = 3600.0
# How soon the count of names is written again after a failure, as on a full disk.
NAME_SAVE_SECONDS = 10.0
# With "any public destination" data can leave anyway, so this cap only bounds memory.
MAX_PINNED_NAMES = 2048
# A name's older addresses stay for clients that cached them, up to this many in all.
MAX_ADDRESSES_PER_NAME = 32
MAX_ADDRESSES_PER_ANSWER = 8
# Names times addresses times ports, in the kernel.
MAX_PINNED_ENDPOINTS = 16384
# Clients cache far past a TTL, but an address that its owner gave up must close some day. Time
# suspended does not count, and a pin with an open connection is renewed.
PIN_SECONDS = 24 * 3600.0
PIN_SWEEP_SECONDS = 300.0
# The TTL in our answers. Short, so that a policy change soon shows in their own caches.
MAX_ANSWER_TTL = 30
# How long an answer is reused at the least, so that a zero TTL cannot make us flood upstream.
MIN_REUSE_SECONDS = 1.0
# And at the most, whatever its TTL: a name that moves is followed, and vetted again.
MAX_REUSE_SECONDS = 60.0
MAX_CNAME_LINKS = 8
# The search for a name's zone asks once for each of its last labels.
MAX_ZONE_LABELS = 6
# For SRV, TXT and the like. The name's owner chooses an answer's size, so a larger one fails.
MAX_RECORDS_PER_ANSWER = 128
MAX_ANSWER_BYTES = 16 << 10
# Which of these questions a guest asks, and when, is a signal, so each goes upstream seldom.
MIN_RECORD_REUSE_SECONDS = 10.0
# For each sandbox, counting each answer and each record at its rough cost in memory.
MAX_CACHED_RECORD_BYTES = 1 << 20
RECORD_OVERHEAD_BYTES = 512
# A longer reply is truncated, and the client asks again over TCP.
MAX_UDP_REPLY_BYTES = 512
# Less than the five seconds after which stub resolvers give up, so the guest hears a failure.
LOOKUP_SECONDS = 4.0
LOOKUP_ATTEMPT_SECONDS = 1.5
# How soon an upstream resolver that has fallen silent is tried again, in the background.
RESOLVER_PROBE_SECONDS = 5.0
# Each holds a socket of this service.
MAX_LOOKUPS_PER_SANDBOX = 64
MAX_DNS_CONNECTIONS_PER_SANDBOX = 16
DNS_CONNECTION_IDLE_SECONDS = 10.0
# One question with the longest name and a generous EDNS record.
MAX_QUERY_BYTES = 1024

# How soon tables that someone flushed are back. Until then every slot is closed.
WATCH_SECONDS = 1.0
# A journal is rewritten once it has this many times the lines that it needs.
JOURNAL_SLACK = 4
# Exported state comes back from the object store. The largest that we write is well below this.
MAX_STATE_BYTES = 16 << 20
