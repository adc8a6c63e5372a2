/** The client's timeouts and size limits. */

const SECOND = 1000;
const KIB = 1024;
const MIB = 1024 * KIB;

/** Long enough for a killed service to be started again, even on a loaded machine. */
export const DEFAULT_RETRY_MS = 60 * SECOND;
/** An address that has never accepted a connection is more likely wrong than restarting. */
export const FIRST_CONTACT_MS = 5 * SECOND;
export const FIRST_BACKOFF_MS = 50;
export const LONGEST_BACKOFF_MS = SECOND;
/** A delay is up to this share longer, so that callers who failed together return apart. */
export const JITTER = 0.25;
/** Someone who aborted a call is waiting for this. */
export const CLEAN_UP_MS = 15 * SECOND;
/** One attempt. Starting a command may include waking its sandbox. */
export const CALL_MS = 120 * SECOND;
/** One long poll of an operation; short enough for the idle timeouts of common proxies. */
export const OPERATION_WAIT_MS = 30 * SECOND;
/** Several heartbeats in a row. A stream that is silent for this long is attached again. */
export const STREAM_SILENCE_MS = 35 * SECOND;
/** A token is replaced this long before it expires, so that it does not expire on the way. */
export const TOKEN_MARGIN_MS = 30 * SECOND;
/** An early renewal of a session may take this long, and so keep a finished program alive. */
export const EARLY_RENEWAL_MS = SECOND;
export const EARLY_RENEWAL_RETRY_MS = 60 * SECOND;
/** Every call that needs a token waits for the API key's exchange, so that must be short. */
export const KEY_EXCHANGE_MS = 20 * SECOND;
/** Longer than the server gives a comparison of disks. */
export const CHANGES_MS = 360 * SECOND;
/** Longer than the server gives a guest to remove a tree. */
export const FILE_CALL_MS = 660 * SECOND;
/** The most that the server puts on a page, for the fewest calls when reading a whole list. */
export const FULL_PAGE = 500;

/** The command chooses how much it prints, so it must not choose the caller's memory use. */
export const DEFAULT_MAX_OUTPUT_BYTES = 64 * MIB;
/** Parsed JSON can take 25 times its size, and the cell chooses how much there is. */
export const MAX_CELL_JSON_CHARACTERS = 6 * MIB;
/** One request of input or of an upload: few round trips, and well below the gateway's limit. */
export const CHUNK_BYTES = 512 * KIB;
/** The most that the server takes of a build's context in one request. */
export const BUILD_PIECE_BYTES = 2 * MIB;
/** A page of sandboxes with large environments is the largest reply. */
export const MAX_REPLY_BYTES = 64 * MIB;
/** The fewest calls that a proxy allows on one connection. More would wait there, unseen. */
export const CALLS_PER_CONNECTION = 100;
/** To one address. With the limit above, this is a gateway's own 10,000 calls. */
export const MAX_CONNECTIONS = 100;
/** What a call may have on its way to a reader. HTTP/2's own 64 KiB would throttle a download. */
export const FLOW_WINDOW_BYTES = 4 * MIB;
/** Many times a bundle of every public root, and so also any profile or Dockerfile. */
export const MAX_TEXT_FILE_BYTES = 4 * MIB;
/** Every pattern of a `.dockerignore` is tried on every file. */
export const MAX_IGNORE_BYTES = 64 * KIB;

/** The guest chooses a file's size and a directory's, so these bound what is held in memory. */
export const DEFAULT_MAX_READ_BYTES = 256 * MIB;
export const MAX_LISTED_FILES = 1_000_000;
export const MAX_TAR_HEADER_BYTES = 64 * KIB;
export const MAX_REMEMBERED_NAME_BYTES = 128 * MIB;
/** A page is empty only if all of its files were removed while it was being read. */
export const MAX_EMPTY_PAGES = 100;
/** Empty files fill a disk too. Past this many members, each takes 512 bytes of `maxBytes`. */
export const UNCOUNTED_MEMBERS = 10_000;
/** Past this much of something excluded, asking for what follows is quicker than receiving it. */
export const MAX_DISCARDED_BYTES = MIB;
/** Tries of an upload that get no further, so a sandbox that keeps being forked gets an error. */
export const UPLOAD_TRIES = 10;
/** What an upload keeps to send again. More than a fast and distant link has in flight. */
export const UPLOAD_WINDOW_BYTES = 32 * MIB;
/** For telling the worker that an upload is given up. Otherwise it finds out within a minute. */
export const CANCEL_UPLOAD_MS = 2 * SECOND;
/** How often a download starts because its file has changed. */
export const DOWNLOAD_TRIES = 3;

/** What is written to a port's connection at once. */
export const PORT_CHUNK_BYTES = 64 * KIB;
/** How long one call carries a port's input. Traefik cuts a request at 60 s. */
export const PORT_INPUT_MS = 20 * SECOND;
/** How long a write to a port waits for a new token: longer than a database's fail-over. */
export const PORT_STALL_MS = 600 * SECOND;
/** How long closing a connection waits for what was written to arrive. */
export const PORT_LINGER_MS = 5 * SECOND;
/** Each is an open call. More wait for their turn. */
export const MAX_FORWARDED_CONNECTIONS = 256;
