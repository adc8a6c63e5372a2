/**
 * Matches paths against patterns, as in `.dockerignore` and `.gitignore`.
 *
 * No regular expression sees a name: a guest chooses names, and could make one backtrack.
 */

import { posix } from "node:path";
import { checkText, invalid } from "../../messages/checks.js";

/** `*`, or a test of one character. */
type Token = "*" | ((character: string) => boolean);

function tokenize(part: string): Token[] {
  const found = part.matchAll(/\\(.)|\[([!^]?)((?![!^]\])[^][^\]]*)\]|[^]/gu);
  return Array.from(found, ([text, escaped, negated, members]): Token => {
    if (text === "*") return "*";
    if (text === "?") return () => true;
    if (members === undefined) return (character) => character === (escaped ?? text);
    const ranges = [...members.matchAll(/\\?([^])(?:-\\?([^]))?/gu)];
    return (character) =>
      ranges.some(([, low = "", high = low]) => low <= character && character <= high) !==
      !!negated;
  });
}

function matchesName(tokens: Token[], name: string[]): boolean {
  // After a mismatch, only the latest star takes one more character.
  let [at, position, star, starAt] = [0, 0, -1, 0];
  while (at < name.length) {
    const token = tokens[position];
    if (token === "*") [star, starAt] = [position++, at];
    else if (token?.(name[at] ?? "")) [at, position] = [at + 1, position + 1];
    else if (star < 0) return false;
    else [at, position] = [++starAt, star + 1];
  }
  return tokens.slice(position).every((token) => token === "*");
}

/** A path pattern. `*`, `?` and `[a-z]` stay within one name; `**` is any number of folders. */
class Pattern {
  readonly #parts: (Token[] | "**")[];

  constructor(text: string) {
    const parts = posix
      .resolve("/", text)
      .slice(1)
      .split("/")
      .flatMap((part) => (/^\*\*./.test(part) ? ["**", part.slice(1)] : [part]));
    if (parts.at(-1) === "**") parts.push("*");
    this.#parts = parts.map((part) => (part === "**" ? part : tokenize(part)));
  }

  /** Returns each number of a path's first names that it matches, and whether more could. */
  match(names: readonly string[]): { depths: number[]; isOpen: boolean } {
    const depths = [];
    let positions = new Set([0]);
    for (const [index, name] of names.entries()) {
      const [following, characters] = [new Set<number>(), [...name]];
      for (let position of positions) {
        while (this.#parts[position] === "**") following.add(position++);
        const tokens = this.#parts[position] as Token[] | undefined;
        if (tokens && matchesName(tokens, characters)) following.add(position + 1);
      }
      if (following.has(this.#parts.length)) depths.push(index + 1);
      if (!(positions = following).size) break;
    }
    return { depths, isOpen: positions.size > 0 };
  }
}

/** A parsed `.dockerignore`. The last line that matches a path decides; `!` re-includes it. */
export class DockerIgnore {
  readonly #rules: { pattern: Pattern; excludes: boolean }[];

  constructor(text: string) {
    const lines = text.split("\n").filter((line) => line.trim() && !line.startsWith("#"));
    this.#rules = lines.map((line) => ({
      pattern: new Pattern(line.trim().replace(/^!\s*/, "")),
      excludes: !line.trim().startsWith("!"),
    }));
  }

  excludes(names: readonly string[]): boolean {
    const rule = this.#rules.findLast(({ pattern }) => pattern.match(names).depths.length);
    return rule?.excludes ?? false;
  }

  /** Whether a `!` line could re-include something inside an excluded folder. */
  mayReinclude(folder: readonly string[]): boolean {
    return this.#rules.some(({ pattern, excludes }) => {
      const { depths, isOpen } = pattern.match(folder);
      return !excludes && (isOpen || depths.length > 0);
    });
  }
}

/** Their filesystems take `.GIT` for `.git`, so a guest could write there by that name. */
const IGNORES_CASE = ["darwin", "win32"].includes(process.platform);
const folded = (text: string) => (IGNORES_CASE ? text.toUpperCase().toLowerCase() : text);

/**
 * What a directory's copy leaves out. The last pattern that matches decides; `!` re-includes.
 *
 * Unlike in a `.dockerignore`, a name without `/` matches at any depth, a final `/` matches only a
 * directory, and nothing inside an excluded directory can be re-included.
 */
export class Exclusions {
  readonly #rules: { pattern: Pattern; onlyDirectories: boolean; excludes: boolean }[] = [];

  /** Each string is one pattern, or the lines of a file of them. */
  constructor(patterns: string | readonly string[] = []) {
    for (const text of [patterns].flat()) {
      for (const line of checkText("exclude", text)
        .replace(/^\uFEFF/, "")
        .split(/\r?\n/)) {
        this.#add(line.replace(/(?<![\\ ]) +$/, ""));
      }
    }
  }

  /** Returns how many of a path's names lead to the first thing that is excluded; 0 if none is. */
  depth(names: readonly string[], isDirectory: boolean): number {
    const verdicts: (boolean | undefined)[] = [];
    const path = names.map(folded);
    for (const { pattern, onlyDirectories, excludes } of this.#rules) {
      for (const depth of pattern.match(path).depths) {
        if (isDirectory || depth < path.length || !onlyDirectories) verdicts[depth] = excludes;
      }
    }
    return Math.max(0, verdicts.indexOf(true));
  }

  #add(line: string): void {
    const bare = line.replace(/^!|\/$/g, "");
    if (!bare || line.startsWith("#")) return;
    if (/\[:[a-z]+:\]/.test(bare)) {
      throw invalid("exclude", `${line} has a named class; write a range such as [0-9]`);
    }
    // A `**` that is not a whole name is an ordinary `*`.
    const body = folded(bare).replace(/(?<=[^/\\*])\*{2,}|(?<!\\)\*{2,}(?=[^/*])/g, "*");
    const pattern = new Pattern(body.includes("/") ? body : `**/${body}`);
    this.#rules.push({ pattern, onlyDirectories: line.endsWith("/"), excludes: line[0] !== "!" });
  }
}
