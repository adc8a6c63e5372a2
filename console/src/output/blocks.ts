/** Turns raw output into blocks of coloured text. A browser lays out only the blocks in view. */

import { isBinary, visibleLines } from "../text/visible";
import type { Piece } from "./tail";

export interface Span {
  text: string;
  className: string;
}

const BLOCK_CHARACTERS = 4096;
const BLOCK_LINES = 50;
// A guest can change the colour at every byte, or write only newlines. These bound the elements.
const BLOCK_SPANS = 100;
const MAX_BLOCKS = 80;

// A colour, another escape sequence, a line's end, or a return to its start.
const CONTROL =
  // eslint-disable-next-line no-control-regex -- It parses them.
  /\x1b\[([\d;]{0,64})m|\x1b\[[0-?]{0,64}[ -/]?[@-~]|\x1b\][^\x07\x1b\n]{0,2048}(?:\x07|\x1b\\)|\x1b[()][0B]|\r{0,8}\n|\r/g;

/** Decodes each run of one stream. A character may be split between two pieces. */
function decode(pieces: readonly Piece[]): { text: string; stderr: boolean }[] {
  const [out, err] = [new TextDecoder(), new TextDecoder()];
  const runs: { text: string; stderr: boolean }[] = [];
  for (const { data, stderr } of pieces) {
    const text = (stderr ? err : out).decode(data, { stream: true });
    const last = runs.at(-1);
    if (last?.stderr === stderr) last.text += text;
    else runs.push({ text, stderr });
  }
  return runs;
}

class Writer {
  readonly blocks: Span[][] = [];
  #block: Span[] = [];
  #lines = 0;
  #characters = 0;
  #line: Span[] = [];
  #returned = false;
  #color = "";
  #bold = false;

  write(text: string, className: string) {
    if (!text) return;
    // A progress bar draws its line again.
    if (this.#returned) this.#line = [];
    this.#returned = false;
    this.#line.push({ text, className: (this.#color || className) + (this.#bold ? " bold" : "") });
  }

  returnToStart() {
    this.#returned = true;
  }

  endLine(ending: string) {
    for (const span of this.#line) {
      for (let at = 0, end; at < span.text.length; at = end) {
        if (this.#characters >= 2 * BLOCK_CHARACTERS || this.#block.length >= BLOCK_SPANS) {
          this.endBlock();
        }
        end = at + BLOCK_CHARACTERS;
        if ((span.text.codePointAt(end - 1) ?? 0) > 0xffff) end += 1;
        this.#append(span.text.slice(at, end), span.className);
      }
    }
    this.#append(ending, this.#block.at(-1)?.className ?? "");
    this.#line = [];
    const isHalfFull =
      this.#characters >= BLOCK_CHARACTERS || this.#block.length >= BLOCK_SPANS / 2;
    if (++this.#lines >= BLOCK_LINES || isHalfFull) this.endBlock();
  }

  endBlock() {
    if (this.#characters) this.blocks.push(this.#block);
    this.#block = [];
    this.#lines = this.#characters = 0;
  }

  /** Follows bold and the 16 basic colours of text. */
  setStyle(parameters: string) {
    const codes = parameters.split(";").map(Number);
    for (let code = codes.shift(); code !== undefined; code = codes.shift()) {
      if (code === 0 || code === 22) this.#bold = false;
      if (code === 0 || code === 39) this.#color = "";
      if (code === 1) this.#bold = true;
      if (/^[39][0-7]$/.test(String(code))) this.#color = `color-${String(code % 10)}`;
      if (code === 38 || code === 48) codes.splice(0, codes[0] === 5 ? 2 : 4);
    }
  }

  #append(text: string, className: string) {
    const last = this.#block.at(-1);
    if (last?.className === className) last.text += text;
    else this.#block.push({ text, className });
    this.#characters += text.length;
  }
}

export function toBlocks(pieces: readonly Piece[]): { blocks: Span[][]; cut: boolean } {
  const writer = new Writer();
  for (const { text, stderr } of decode(pieces)) {
    const className = stderr ? "stderr" : "";
    let at = 0;
    for (const found of text.matchAll(CONTROL)) {
      writer.write(text.slice(at, found.index), className);
      at = found.index + found[0].length;
      if (found[1] !== undefined) writer.setStyle(found[1]);
      else if (found[0].endsWith("\n")) writer.endLine("\n");
      else if (found[0] === "\r") writer.returnToStart();
    }
    writer.write(text.slice(at), className);
  }
  writer.endLine("");
  writer.endBlock();
  return {
    blocks: readable(writer.blocks.slice(-MAX_BLOCKS)),
    cut: writer.blocks.length > MAX_BLOCKS,
  };
}

const NOT_TEXT = [{ text: "Bytes that are not text. The download has them.", className: "remark" }];

function readable(blocks: Span[][]): Span[][] {
  return blocks
    .map((spans) =>
      isBinary(spans.map((span) => span.text).join(""))
        ? NOT_TEXT
        : spans.map((span) => ({ ...span, text: visibleLines(span.text) })),
    )
    .filter((block, index, all) => block !== NOT_TEXT || all[index - 1] !== NOT_TEXT);
}
