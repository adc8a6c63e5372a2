"""Bounds on policies and secrets."""

# A decision may visit every rule, and a policy travels with each placement.
MAX_RULES = 1000
# Enough for the longest name, a long path and many ports.
MAX_RULE_CHARACTERS = 2048
# Each port of a direct rule is one kernel set element for each pinned address.
MAX_PORTS_PER_RULE = 128
# The same, summed over a policy.
MAX_PORTS_PER_POLICY = 4096
# Each port that a sandbox sends through the proxy, 80 and 443 included, takes one listener.
MAX_PROXIED_PORTS = 32
# More than HTTP and WebDAV define together.
MAX_METHODS_PER_RULE = 32
MAX_PATH_PREFIX_CHARACTERS = 1024
# Read whole, before its rules are counted.
MAX_POLICY_FILE_BYTES = 4 << 20

# Common servers refuse a longer header line.
MAX_SECRET_BYTES = 8192
MAX_SECRET_HOSTS = 32
# The proxy looks at each on every request.
MAX_SECRETS_PER_SANDBOX = 32
MAX_HEADER_NAME_CHARACTERS = 128
MAX_USERNAME_CHARACTERS = 256
