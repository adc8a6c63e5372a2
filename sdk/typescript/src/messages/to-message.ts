/** Makes protobuf messages from plain values. An error names the field at fault. */

import { create, isMessage, ScalarType } from "@bufbuild/protobuf";
import type { DescField, DescMessage, MessageShape } from "@bufbuild/protobuf";
import { durationFromMs, timestampFromDate } from "@bufbuild/protobuf/wkt";
import { checkText, checkValue, invalid, unknownName } from "./checks.js";
import { DURATION, nameOf, TIMESTAMP, wordsOf, type FieldNames } from "./fields.js";

export type Values<D extends DescMessage> = Partial<Record<FieldNames<MessageShape<D>>, unknown>>;

/** The longest that a `Duration` holds: 10,000 years. */
const MAX_DURATION_MS = 315_576_000_000_000;

/** Makes a message from the values that are neither `undefined` nor `null`. */
export function toMessage<D extends DescMessage>(
  schema: D,
  values: Values<D>,
  prefix = "",
): MessageShape<D> {
  const message = create(schema);
  const target = message as Record<string, unknown>;
  const chosen = new Map<string, string>();
  for (const [name, value] of Object.entries(values)) {
    const path = prefix + name;
    const field = schema.fields.find((each) => nameOf(each) === name);
    if (!field) throw unknownName(path, name, schema.fields.map(nameOf));
    if (value === undefined || value === null) continue;
    if (field.oneof) {
      const other = chosen.get(field.oneof.name);
      if (other) throw invalid(path, `give it or ${other}, not both`);
      chosen.set(field.oneof.name, name);
      target[field.oneof.localName] = { case: field.localName, value: toField(field, value, path) };
    } else {
      target[field.localName] = toField(field, value, path);
    }
  }
  return message;
}

function toField(field: DescField, value: unknown, path: string): unknown {
  if (field.fieldKind === "list") {
    checkValue(path, value, "list");
    return Array.from(value as unknown[], (item, at) => toValue(field, item, `${path}[${at}]`));
  }
  if (field.fieldKind === "map") {
    checkValue(path, value, "object");
    // `fromEntries` defines properties, so a key such as `__proto__` stays data.
    return Object.fromEntries(
      Object.entries(value as object).map(([key, item]) => [
        checkText(path, key),
        toValue(field, item, `${path}.${key}`),
      ]),
    );
  }
  return toValue(field, value, path);
}

function toValue(field: DescField, value: unknown, path: string): unknown {
  if (field.enum) {
    const words = wordsOf(field.enum);
    const found = words.find(([, word]) => word === value);
    if (!found) throw invalid(path, `expected one of ${words.map(([, word]) => word).join(", ")}`);
    return found[0];
  }
  if (!field.message) return toScalar(field.scalar, value, path);
  if (field.message.typeName === DURATION) {
    checkValue(path, value, "amount");
    if ((value as number) > MAX_DURATION_MS) throw invalid(path, "it is too long; leave it out");
    return durationFromMs(Math.ceil(value as number));
  }
  if (field.message.typeName === TIMESTAMP) {
    checkValue(path, value, "date");
    return timestampFromDate(value as Date);
  }
  if (isMessage(value, field.message)) return value;
  checkValue(path, value, "object");
  return toMessage(field.message, value as object, `${path}.`);
}

function toScalar(type: ScalarType, value: unknown, path: string): unknown {
  switch (type) {
    case ScalarType.STRING:
      return checkText(path, value);
    case ScalarType.BOOL:
      checkValue(path, value, "boolean");
      return value;
    case ScalarType.INT64:
      checkValue(path, value, "integer");
      return BigInt(value as number);
    case ScalarType.INT32:
      checkValue(path, value, "integer");
      if (((value as number) | 0) !== value) throw invalid(path, "it is out of range");
      return value;
    default:
      // Only bytes are left, and the client makes those itself.
      return value;
  }
}
