/** The options of commands, shells and cells. */

import type { CallOptions, Data } from "../options.js";
import type { CellResult, Context, Terminal } from "../records/index.js";

/** A string is run by bash, or by sh in an image without bash. An array is the argv. */
export type Command = string | readonly string[];

export interface PlaceOptions {
  /** The working directory; by default, the template's. */
  cwd?: string;
  /** A name or number, with an optional `:group`; by default, the template's. */
  user?: string;
}

export interface TimeoutOptions extends CallOptions {
  /** Ends the command after this long, with the outcome `"timed_out"`. By default, never. */
  timeoutMs?: number;
}

export interface KeepOptions {
  /** How much to keep of the end of stdout, and of stderr; 64 MiB by default. */
  maxOutputBytes?: number;
}

export interface CommandOptions extends PlaceOptions, TimeoutOptions {
  /** Environment variables, on top of the sandbox's. */
  env?: Readonly<Record<string, string>>;
  /** A name of your own, which its `info` then has. */
  tag?: string;
}

export interface RunOptions extends CommandOptions, KeepOptions {
  /** The command's whole input. */
  stdin?: Data;
}

export interface StartOptions extends CommandOptions {
  /** Whether its input stays open, for `write`. True by default. */
  stdin?: boolean;
  /** Gives it a terminal; of 24 rows and 80 columns, for `true`. */
  pty?: boolean | Terminal;
}

export interface WaitOptions extends CallOptions {
  /** Stops waiting after this long, with a `DeadlineExceededError`. The command goes on. */
  timeoutMs?: number;
}

export interface OutputOptions extends WaitOptions {
  /** Where to start; 0 by default. */
  offset?: number;
  /** With `false`, it ends with the output so far, and not with the command. */
  follow?: boolean;
  /** With `false`, a cut is an error. Attaching again would wake a sandbox that was just parked. */
  reattach?: boolean;
}

export interface InputOptions extends CallOptions {
  /** Gives the command end-of-file after the data. */
  close?: boolean;
  /** With the same id and data, a write that is repeated after an error writes nothing twice. */
  requestId?: string;
}

export type Language = "python" | "bash" | "javascript" | "typescript";

export interface CellCallbacks extends CallOptions, KeepOptions {
  /** Called with each piece of text as it is printed. A promise that it returns is awaited. */
  onStdout?: (text: string) => unknown;
  onStderr?: (text: string) => unknown;
  /** Called with each table, chart or value as it is shown. */
  onResult?: (result: CellResult) => unknown;
}

export interface CellOptions extends CellCallbacks {
  /** Whose variables it has. Made on first use; by default, the language's own. */
  context?: string | Context;
  /** By default the context's, or else Python. */
  language?: Language;
  /** Interrupts the cell after this long. By default, never. */
  timeoutMs?: number;
  /** Environment variables for this cell only. */
  env?: Readonly<Record<string, string>>;
}
