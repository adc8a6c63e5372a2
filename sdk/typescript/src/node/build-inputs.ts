/** Reads and packs what a build needs from this machine. */

import { existsSync } from "node:fs";
import { stat } from "node:fs/promises";
import { join } from "node:path";
import type { Signal } from "../calls/aborting.js";
import type { Content } from "../files/content.js";
import { MAX_IGNORE_BYTES } from "../limits.js";
import { invalid } from "../messages/checks.js";
import { readPieces } from "./copying/local-files.js";
import { packEntries, walk } from "./copying/packing.js";
import { DockerIgnore } from "./copying/patterns.js";
import { readIfThere, readSaved } from "./text-files.js";

const IGNORE_FILE = ".dockerignore";

const unreadable = (field: string, path: string, error: unknown) =>
  invalid(field, `cannot read ${path}: ${(error as Error).message}`);

function readIgnore(field: string, path: string): string | undefined {
  try {
    return readIfThere(path, MAX_IGNORE_BYTES);
  } catch (error) {
    throw unreadable(field, path, error);
  }
}

export function readDockerfile(given: string | undefined, context = "") {
  const [usual, lower] = [join(context, "Dockerfile"), join(context, "dockerfile")];
  const path = given ?? (!existsSync(usual) && existsSync(lower) ? lower : usual);
  const ignore = readIgnore("dockerfile", path + IGNORE_FILE);
  try {
    return { text: readSaved(path), ignore };
  } catch (error) {
    throw unreadable("dockerfile", path, error);
  }
}

export async function pack(
  path: string,
  field: string,
  rules: string | undefined,
  signal: Signal,
): Promise<Content> {
  const ignore = new DockerIgnore(rules ?? readIgnore(field, join(path, IGNORE_FILE)) ?? "");
  const choose = (names: string[]) => {
    const keep = names.length > 0 && !ignore.excludes(names);
    return { keep, enter: keep || !names.length || ignore.mayReinclude(names) };
  };
  try {
    const status = await stat(path);
    if (status.isDirectory()) return (await packEntries(walk(path, choose, signal))).content;
    return { pieces: () => readPieces(path, status.size), canRepeat: true, size: status.size };
  } catch (error) {
    signal?.throwIfAborted();
    throw unreadable(field, path, error);
  }
}
