/**
 * Writes and reads single tar headers, in the POSIX form that the guest uses.
 *
 * Node's tar libraries take names for UTF-8, and so would change or merge those that are not.
 */

import { unsafeContent } from "../../files/transfers.js";

/** A file's name as bytes, with one character of the string for each. */
export type Name = string;
export const toName = (text: string): Name => Buffer.from(text).toString("latin1");
export const toText = (name: Name): string => Buffer.from(name, "latin1").toString();

export const BLOCK = 512;
export const padded = (size: number) => Math.ceil(size / BLOCK) * BLOCK;

const FLAGS = { file: "0", hardLink: "1", symlink: "2", directory: "5", extended: "x" };
const NAME_BYTES = 100;
/** The most that a header's eleven octal digits hold. */
const MAX_NUMBER = 8 ** 11 - 1;

export interface Member {
  name: Name;
  /** `special` is a FIFO or a device. */
  type: keyof typeof FLAGS | "special";
  mode: number;
  size: number;
  /** In seconds. */
  time: number;
  target: Name;
}

const clampTime = (time: number) => Math.min(Math.max(Math.floor(time) || 0, 0), MAX_NUMBER);

function checksum(block: Buffer): number {
  return block.reduce((sum, byte, at) => sum + (at >= 148 && at < 156 ? 0x20 : byte), 0);
}

/** Returns a member's header, after an extended one if something does not fit. */
export function writeHeader(member: Member & { type: keyof typeof FLAGS }): Buffer {
  const { name, target, size } = member;
  const block = Buffer.alloc(BLOCK);
  const number = (at: number, digits: number, value: number) =>
    block.write(value.toString(8).padStart(digits, "0"), at);
  block.write(name, 0, NAME_BYTES, "latin1");
  number(100, 7, member.mode);
  number(108, 7, 0);
  number(116, 7, 0);
  number(124, 11, size > MAX_NUMBER ? 0 : size);
  number(136, 11, clampTime(member.time));
  block.write(FLAGS[member.type], 156);
  block.write(target, 157, NAME_BYTES, "latin1");
  block.write("ustar\u000000", 257);
  number(148, 6, checksum(block));
  const records = [
    name.length > NAME_BYTES ? record("path", name) : "",
    target.length > NAME_BYTES ? record("linkpath", target) : "",
    size > MAX_NUMBER ? record("size", String(size)) : "",
  ].join("");
  if (!records) return block;
  const about = { ...member, name: "././@PaxHeader", target: "", size: records.length };
  const body = Buffer.from(records.padEnd(padded(records.length), "\0"), "latin1");
  return Buffer.concat([writeHeader({ ...about, type: "extended" }), body, block]);
}

/** Returns `length key=value` and a newline, where the length counts its own digits. */
function record(key: string, value: string): string {
  const rest = ` ${key}=${value}\n`;
  return `${rest.length + String(rest.length + String(rest.length).length).length}${rest}`;
}

const damaged = (what: string) => unsafeContent(`the archive is damaged (${what})`);

export function readHeader(block: Buffer): Member {
  const text = (at: number, length: number) =>
    block.toString("latin1", at, at + length).replace(/\0.*/s, "");
  const number = (at: number, length: number) => {
    if (!/^ *[0-7]* *$/.test(text(at, length))) throw damaged("a bad number");
    return parseInt(text(at, length), 8) || 0;
  };
  if (number(148, 8) !== checksum(block)) throw damaged("a bad checksum");
  const flag = text(156, 1) || FLAGS.file;
  const known = Object.entries(FLAGS).find(([, each]) => each === flag)?.[0];
  const type = (known ?? ("346".includes(flag) ? "special" : undefined)) as Member["type"];
  if (!type) throw damaged("a member of no known type");
  const name = [text(345, 155), text(0, NAME_BYTES)].filter(Boolean).join("/");
  const [mode, size, time] = [number(100, 8), number(124, 12), number(136, 12)];
  return { name, type, mode, size, time, target: text(157, NAME_BYTES) };
}

/** Returns what the records of an extended header replace in the next member. */
export function readExtended(body: Buffer): Partial<Member> {
  const fields: Partial<Member> = {};
  for (let text = body.toString("latin1"); text;) {
    const [head, digits, key] = /^(\d{1,9}) ([^=]*)=/.exec(text) ?? [];
    const length = Number(digits);
    if (!head || length <= head.length || length > text.length) throw damaged("a bad record");
    const value = text.slice(head.length, length - 1);
    if (key === "path") fields.name = value;
    if (key === "linkpath") fields.target = value;
    if (key === "mtime") fields.time = clampTime(Number(value));
    if (key === "size") {
      if (!/^\d{1,15}$/.test(value)) throw damaged("a bad size");
      fields.size = Number(value);
    }
    text = text.slice(length);
  }
  return fields;
}
