/** Changes how a record is shown, and none of its fields. */

const INSPECT = Symbol.for("nodejs.util.inspect.custom");

/** Has Node's `console.log` print what `view` gives, in place of `record`. */
export function logAs<T extends object>(record: T, view: (record: T) => object): T {
  return Object.defineProperty(record, INSPECT, { value: () => view(record) });
}

/** Has both `console.log` and `JSON.stringify` use `view`. */
export function showAs<T extends object>(record: T, view: (record: T) => object): T {
  return Object.defineProperty(logAs(record, view), "toJSON", { value: () => view(record) });
}
