/** The options of calls that make, find and change sandboxes. */

import type {
  CallOptions,
  CapacityOptions,
  EtagOptions,
  FirstUseOptions,
  LabelFilter,
  PolicyOptions,
} from "../options.js";
import type {
  IdleAction,
  RateLimits,
  Resources,
  SecretAttachment,
  Snapshot,
  State,
} from "../records/index.js";

type Strings = Readonly<Record<string, string>>;

export interface TimerOptions {
  /** How long without activity counts as idle; 15 minutes by default. */
  idleTimeoutMs?: number;
  /** What happens when it is idle; `"suspend"` by default. */
  idleAction?: IdleAction;
  /** Whether using a parked sandbox wakes it; true by default. */
  wakeOnUse?: boolean;
  /** Deletes it after this long, in any state. */
  ttlMs?: number | null;
  /** Deletes it at this time, instead of after `ttlMs`. */
  expireTime?: Date | null;
  /** Suspends it, however busy, this long after it starts or wakes from a suspend. */
  runTimeoutMs?: number | null;
  /** Deletes it at the end of `runTimeoutMs` instead. */
  deleteOnRunTimeout?: boolean;
  /** Drops its memory at the end of `runTimeoutMs`. */
  diskOnlyOnRunTimeout?: boolean;
  /** Stands in for `runTimeoutMs` after using it has woken it. */
  wakeOnUseRunTimeoutMs?: number | null;
}

/** A size that is not given is the template's or snapshot's. `base` has 1, 512 and 4096. */
export interface CreateOptions
  extends
    CapacityOptions,
    FirstUseOptions,
    PolicyOptions,
    TimerOptions,
    RateLimits,
    Partial<Resources> {
  /** A name or digest; `base` by default. */
  template?: string;
  /** A snapshot, or its id or alias, to start from instead of a template. */
  snapshot?: string | Snapshot;
  /** Boots the disk of `snapshot` without its memory. */
  cold?: boolean;
  /** A name, unique in the project, that can stand for the id. */
  alias?: string;
  /** Gives it no network device. By default, it is as its snapshot was. */
  offline?: boolean;
  /** Environment variables for every command. */
  env?: Strings;
  /** Keys and values that `list`, `events` and `purge` can select by. */
  labels?: Strings;
  /** Keys and values of any text, which only `list` can select by. */
  annotations?: Strings;
  /** Secrets for the proxy to add to requests. */
  secrets?: readonly (string | SecretAttachment)[];
  /** Refuses an emulated VM. */
  requireKvm?: boolean;
  /** The worker to start on. For operators. */
  worker?: string;
}

export interface SandboxFilter extends CallOptions {
  labels?: LabelFilter;
  /** All must match. */
  annotations?: Strings;
  /** Any may match. */
  state?: State | readonly State[];
  /** By default, the oldest is first. */
  newestFirst?: boolean;
}

export interface EventOptions extends CallOptions {
  sandboxId?: string;
  labels?: LabelFilter;
  /** First replays the events that came after this one. By default, only new ones come. */
  afterSequence?: number;
  /** Called once it is attached, and after each cut. Nothing that happens later is missed. */
  onAttach?: () => unknown;
}

/** It changes only what it names. `null` removes an alias or a time limit. */
export interface UpdateOptions extends EtagOptions, TimerOptions {
  alias?: string | null;
  /** Replaces them all. */
  labels?: Strings;
}

/** What differs for one child of a fork. */
export interface ForkChild {
  alias?: string;
  env?: Strings;
  labels?: Strings;
}

export interface ForkOptions extends CapacityOptions {
  /** How many children; by default the length of `children`, or else 1. */
  count?: number;
  /** Added to the parent's, for every child. Only new commands see it. */
  env?: Strings;
  /** Added to the parent's, for every child. */
  labels?: Strings;
  children?: readonly ForkChild[];
  /** Gives the children the parent's secrets. Needs the `policy` scope. */
  inheritSecrets?: boolean;
}

export interface SnapshotOptions extends CallOptions {
  /** A name that can stand for the snapshot's id. */
  alias?: string;
  labels?: Strings;
  /** Deletes it after this long. */
  ttlMs?: number;
  /** Leaves the memory out, so that a sandbox which is made from it boots. */
  diskOnly?: boolean;
}

export interface ChangesOptions extends CallOptions {
  /** What to compare with; by default, the template. */
  since?: string | Snapshot;
  /** Gives each text file a unified diff. */
  diff?: boolean;
  /** Looks only in these. */
  paths?: readonly string[];
  /** Leaves out what these patterns match, such as `.git` or `*.pyc`. */
  exclude?: readonly string[];
  /** Past this many changes, by default 10,000, the list is `truncated`. */
  limit?: number;
}

export interface EgressFilter extends CallOptions {
  deniedOnly?: boolean;
  /** Only entries with a higher `sequence`. */
  afterSequence?: number;
}

export interface ProcessFilter extends CallOptions {
  runningOnly?: boolean;
  /** By default, the oldest is first. */
  newestFirst?: boolean;
}
