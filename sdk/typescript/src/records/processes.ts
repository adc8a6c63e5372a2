/** Commands, shells and cells: their output, and how they end. */

import type { EgressLogEntry } from "./network.js";

export type Bytes = Uint8Array<ArrayBuffer>;
export type OutcomeKind = "exited" | "signaled" | "timed_out" | "out_of_memory" | "lost";

/** Bytes exactly as a process wrote them. Both streams share one range of offsets. */
export interface Chunk {
  data: Bytes;
  stream: "stdout" | "stderr";
  offset: number;
  /** How many bytes just before these passed the retention limit unread. */
  gap: number;
}

/** How and when a process ended. */
export interface Outcome {
  kind: OutcomeKind;
  /** Absent unless it `"exited"`. */
  exitCode?: number;
  /** Absent unless it was `"signaled"`. */
  signal?: number;
  /** Why, for `"lost"`. For a call in a shell, also what became of the shell. */
  message: string;
  endTime?: Date;
  /** Whether its shell or kernel has ended. The next call gets a new one, with no variables. */
  stateLost: boolean;
  /** What the network policy denied the sandbox while the process ran: the latest 20. */
  denials: EgressLogEntry[];
  /** Whether there may have been others. */
  denialsIncomplete?: boolean;
}

/** How a command ended, and what it printed. In a log or as JSON, it has its text and no bytes. */
export interface Result extends Omit<Outcome, "kind"> {
  outcome: OutcomeKind;
  stdout: Bytes;
  stderr: Bytes;
  /** `stdout` as UTF-8, with U+FFFD for what is not. */
  readonly text: string;
  /** The same for `stderr`. */
  readonly stderrText: string;
  /** Whether the oldest output was dropped, by the server or by `maxOutputBytes`. */
  truncated: boolean;
}

/** The size of a process's terminal. */
export interface Terminal {
  rows: number;
  columns: number;
}

/** A process's command and status. */
export interface ProcessInfo {
  id: string;
  sandboxId: string;
  argv: string[];
  cwd: string;
  user: string;
  timeoutMs?: number;
  stdin: boolean;
  terminal?: Terminal;
  pid: number;
  startTime?: Date;
  /** Absent while it runs. */
  outcome?: Outcome;
  outputSize: number;
  /** For a call in a shell, that shell's name. */
  shell: string;
  /** For a cell, its context's name. */
  context: string;
  tag: string;
}

/** A named shell. `user` and `cwd` are as its first call gave them. */
export interface ShellInfo {
  name: string;
  user: string;
  cwd: string;
  busy: boolean;
}

/** A named kernel, whose cells share its variables. `user` and `cwd` are as it was made. */
export interface Context extends ShellInfo {
  language: string;
}

/** One thing that a cell showed. Each of its three maps is by MIME type. */
export interface CellResult {
  /** Such as `text/plain`, `text/html` and `image/svg+xml`. */
  text: Record<string, string>;
  /** Parsed, such as `application/json`. */
  json: Record<string, unknown>;
  /** Such as `image/png`. */
  binary: Record<string, Bytes>;
  /** Whether it is the value of the cell's last expression. */
  isValue: boolean;
  /** What was cut or left out for its size. */
  note: string;
}

/** What a cell threw, or else what ended it, such as `TimeoutError` or `DeadKernel`. */
export interface CellError {
  name: string;
  value: string;
  traceback: string;
}

/** What a cell printed and showed, and how it ended. */
export interface Execution {
  /** The plain text of the cell's last value, if it has one. */
  text?: string;
  stdout: string;
  stderr: string;
  results: CellResult[];
  error?: CellError;
  outcome: OutcomeKind;
  /** Whether output was dropped, or a result was cut. Such a result has a `note`. */
  truncated: boolean;
  /** Whether the kernel has ended. The next cell gets a new one, with no variables. */
  stateLost: boolean;
  executionCount: number;
  processId: string;
  denials: EgressLogEntry[];
}
