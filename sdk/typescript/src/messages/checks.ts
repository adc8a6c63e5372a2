/** Checks arguments by name and type, since plain JavaScript has no compiler to do that. */

import { InvalidArgumentError } from "../errors.js";

const tagOf = (value: unknown) => Object.prototype.toString.call(value).slice(8, -1);

/** Whether it is an ordinary object. A `Map` is not: its entries would be read as none. */
export const isObject = (value: unknown): value is Record<string, unknown> =>
  tagOf(value) === "Object";
export const isDate = (value: unknown): value is Date =>
  tagOf(value) === "Date" && !Number.isNaN(Number(value));
export const isList = (value: unknown): value is readonly unknown[] => Array.isArray(value);

const KINDS = {
  string: ["a string", (value) => typeof value === "string"],
  integer: ["a whole number", Number.isSafeInteger],
  amount: ["a number that is not negative", (value) => typeof value === "number" && value >= 0],
  boolean: ["true or false", (value) => typeof value === "boolean"],
  function: ["a function", (value) => typeof value === "function"],
  list: ["an array", isList],
  object: ["a plain object", isObject],
  date: ["a valid Date", isDate],
  blob: ["a Blob", (value) => value instanceof Blob],
  signal: ["an AbortSignal", (value) => tagOf(value) === "AbortSignal"],
  null: ["null", (value) => value === null],
  /** Checked where it is used. */
  data: ["data", (value) => value !== null],
} satisfies Record<string, [string, (value: unknown) => boolean]>;

type Kinds = keyof typeof KINDS | readonly (keyof typeof KINDS)[];
/** The kind of each option of `T`. The compiler keeps the two in step. */
export type Shape<T> = Record<Exclude<keyof T, "signal">, Kinds>;

const ADVICE: Record<string, string> = {
  envs: "env",
  environment: "env",
  metadata: "labels",
  name: "alias",
  cpus: "vcpus",
  memory: "memoryMib",
  memoryMb: "memoryMib",
  workdir: "cwd",
  input: "stdin",
  timeout: "ttlMs",
  timeoutMs: "ttlMs",
  allowInternetAccess: "allowPublic",
};

export function invalid(field: string, problem: string, reason?: string): InvalidArgumentError {
  return new InvalidArgumentError(`${field}: ${problem}`, { field, reason });
}

/** Throws unless `value` is of one of `kinds`. The error never quotes it: it may be a secret. */
export function checkValue(field: string, value: unknown, kinds: Kinds): void {
  const allowed = typeof kinds === "string" ? [kinds] : kinds;
  if (!allowed.some((kind) => KINDS[kind][1](value))) {
    const found = typeof value === "number" ? String(value) : tagOf(value).toLowerCase();
    throw invalid(field, `expected ${allowed.map((k) => KINDS[k][0]).join(" or ")}, not ${found}`);
  }
}

/** Returns `text`, unless UTF-8 could not carry it unchanged. */
export function checkText(field: string, text: unknown): string {
  checkValue(field, text, "string");
  if (!(text as string).isWellFormed()) throw invalid(field, "it is not valid Unicode");
  return text as string;
}

/** Returns `options`, unless one is unknown or of the wrong kind. `undefined` is as if absent. */
export function checked<T extends object>(options: T, shape: NoInfer<Shape<T>>): T {
  checkValue("options", options, "object");
  const known: Record<string, Kinds> = { ...shape, signal: "signal" };
  for (const [name, value] of Object.entries(options)) {
    const kinds = Object.hasOwn(known, name) ? known[name] : undefined;
    if (kinds === undefined) throw unknownName(name, name, Object.keys(known));
    if (value !== undefined) checkValue(name, value, kinds);
  }
  return options;
}

export function unknownName(field: string, name: string, known: string[]): InvalidArgumentError {
  const bare = (each: string) => each.replace(/_|Ms$/g, "").toLowerCase();
  const meant =
    known.find((each) => bare(each) === bare(name)) ?? known.find((each) => each === ADVICE[name]);
  const advice = meant ? `did you mean ${meant}?` : `it takes ${known.join(", ")}`;
  return invalid(field, `no such option; ${advice}`, "UNKNOWN_FIELD");
}

export function checkPort(field: string, port: number, least: number): void {
  if (!Number.isInteger(port) || port < least || port > 65535) {
    throw invalid(field, `expected a port from ${least} to 65535`);
  }
}
