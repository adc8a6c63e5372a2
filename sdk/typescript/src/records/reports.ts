/** What sandboxes ran, reached and used. */

import type { EgressLogEntry } from "./network.js";
import type { Outcome } from "./processes.js";
import type { State } from "./sandboxes.js";

/** A command, cell or shell call, as a report keeps it. */
export interface ReportedCommand {
  id: string;
  /** With `***` for values of variables and secrets, and for URLs' queries and passwords. */
  argv: string[];
  argvTruncated: boolean;
  /** As the caller gave it, like `user`. Empty for the default. */
  cwd: string;
  user: string;
  shell: string;
  context: string;
  startTime: Date;
  /** Absent while it runs. */
  outcome?: Outcome;
}

/** What was used, summed across suspends, restarts, rollbacks and moves. */
export interface CumulativeUsage {
  cpuSeconds: number;
  /** Neither paused nor suspended. */
  runningSeconds: number;
  /** In a total, the highest of any one sandbox. */
  peakMemoryBytes: number;
  memoryByteSeconds: number;
  commands: number;
}

/** One sandbox's commands, network decisions and usage. It outlives the sandbox. */
export interface SandboxReport {
  sandboxId: string;
  alias: string;
  labels: Record<string, string>;
  template: string;
  state: State;
  createTime: Date;
  deleteTime?: Date;
  /** When the report of a deleted sandbox goes. */
  expireTime?: Date;
  usage: CumulativeUsage;
  /** The latest, oldest first. */
  commands: ReportedCommand[];
  commandsDropped: number;
  /** The latest, oldest first. Denials have a bound of their own. */
  network: EgressLogEntry[];
  networkDropped: number;
  /** A sentence for each thing that it lacks, beyond its bounds. Empty if it is complete. */
  gaps: string[];
}

/** The usage of a group of sandboxes. */
export interface UsageTotal {
  /** Their value of the label, or their project's id. Empty for those without the label. */
  group: string;
  sandboxes: number;
  usage: CumulativeUsage;
}
