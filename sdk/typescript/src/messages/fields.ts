/** How the fields and enums of messages are named in records and options. */

import type { DescEnum, DescField, Message } from "@bufbuild/protobuf";
import type { Duration } from "@bufbuild/protobuf/wkt";

export const DURATION = "google.protobuf.Duration";
export const TIMESTAMP = "google.protobuf.Timestamp";

/** The compiler's view of `nameOf`, for every field of `M`. */
export type FieldNames<M> = {
  [K in Exclude<keyof M, keyof Message> & string]-?: M[K] extends { case: infer Case }
    ? Case & string
    : NonNullable<M[K]> extends Duration
      ? `${K}Ms`
      : K;
}[Exclude<keyof M, keyof Message> & string];

export function nameOf(field: DescField): string {
  return field.message?.typeName === DURATION ? `${field.localName}Ms` : field.localName;
}

/** Returns each value's number and its word, such as `running`. The unset value has none. */
export function wordsOf(kind: DescEnum): [number, string][] {
  return kind.values.slice(1).map((value) => [value.number, value.localName.toLowerCase()]);
}

/** Returns the mask of an update to the fields of `changes`, which are under `prefix`. */
export function maskPaths(changes: object, prefix = ""): string[] {
  return Object.entries(changes)
    .filter(([, value]) => value !== undefined)
    .map(([name]) => prefix + name.replace(/Ms$/, "").replace(/[A-Z]/g, "_$&").toLowerCase());
}
