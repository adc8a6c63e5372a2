import "./adoptedStyle";

import { FitAddon } from "@xterm/addon-fit";
import { Terminal } from "@xterm/xterm";

const SCROLLBACK_LINES = 5000;
// xterm.js lets the page run only between two writes, so each must be quick to parse.
const PIECE_BYTES = 4096;
// xterm.js repeats these as often as the guest says, which may be two billion times. No screen
// needs more. They repeat a character, insert, delete or scroll lines, and move by tabs.
const REPEATED_SEQUENCES = ["b", "L", "M", "S", "T", "I", "Z"];
const MAX_REPEATS = 1000;
// Titles, links and the clipboard.
const IGNORED_COMMANDS = [0, 1, 2, 8, 52];
const ESC = "\x1b";
const PASTE_START = `${ESC}[200~`;

const THEME = {
  background: "#151412",
  foreground: "#e6e2db",
  cursor: "#e8a33d",
  selectionBackground: "#e8a33d55",
  black: "#2d2a27",
  red: "#ff8a80",
  green: "#7bd88f",
  yellow: "#f0c674",
  blue: "#86b5ff",
  magenta: "#d9a0f0",
  cyan: "#6fd6d6",
  white: "#d5d0c8",
  brightBlack: "#8f897f",
  brightRed: "#ffab9f",
  brightGreen: "#9be8ab",
  brightYellow: "#f8d998",
  brightBlue: "#a9caff",
  brightMagenta: "#e8bff7",
  brightCyan: "#9ae6e6",
  brightWhite: "#ffffff",
};

interface Listeners {
  /** Something was typed or pasted. */
  onInput: (data: Uint8Array) => void;
  /** The emulator answers a program's question, or reports the mouse or the focus. */
  onReport: (data: Uint8Array) => void;
  onResize: () => void;
  /** The keys that leave the terminal were pressed. */
  onLeave: () => void;
}

/** xterm.js, set up for the output of a hostile guest. */
export class Emulator {
  readonly #terminal: Terminal;
  readonly #observer: ResizeObserver;
  #replaying = false;

  constructor(parent: HTMLElement, listeners: Listeners) {
    const terminal = (this.#terminal = new Terminal({
      theme: THEME,
      fontFamily: getComputedStyle(parent).getPropertyValue("--mono"),
      fontSize: 13,
      lineHeight: 1.2,
      scrollback: SCROLLBACK_LINES,
      // Otherwise it logs each byte that it cannot parse.
      logLevel: "off",
    }));
    for (const command of IGNORED_COMMANDS) terminal.parser.registerOscHandler(command, () => true);
    for (const final of REPEATED_SEQUENCES) {
      terminal.parser.registerCsiHandler({ final }, ([times]) => Number(times) > MAX_REPEATS);
    }
    terminal.attachCustomKeyEventHandler((event) => {
      if (event.key !== "F6" || event.ctrlKey || event.altKey || event.shiftKey) return true;
      event.preventDefault();
      if (event.type === "keydown") listeners.onLeave();
      return false;
    });
    this.#listen(listeners);

    const fit = new FitAddon();
    terminal.loadAddon(fit);
    terminal.open(parent);
    fit.fit();
    terminal.onResize(listeners.onResize);
    this.#observer = new ResizeObserver(() => {
      fit.fit();
    });
    this.#observer.observe(parent);
  }

  get size(): { rows: number; columns: number } {
    return { rows: this.#terminal.rows, columns: this.#terminal.cols };
  }

  /** Resolves once the bytes are parsed. Questions in `old` bytes get no answer. */
  async show(data: Uint8Array, old: boolean): Promise<void> {
    this.#replaying = old;
    for (let at = 0; at < data.length; at += PIECE_BYTES) {
      this.#terminal.write(data.subarray(at, at + PIECE_BYTES));
    }
    await new Promise<void>((resolve) => {
      this.#terminal.write("", resolve);
    });
    this.#replaying = false;
  }

  focus(): void {
    this.#terminal.focus();
  }

  dispose(): void {
    this.#observer.disconnect();
    this.#terminal.dispose();
  }

  /** Tells typing from reports, which xterm.js sends alike. Every report starts with ESC. */
  #listen({ onInput, onReport }: Listeners) {
    const encoder = new TextEncoder();
    let pressed: string | undefined;
    const report = (data: Uint8Array) => {
      if (!this.#replaying) onReport(data);
    };
    this.#terminal.onKey(({ key }) => (pressed = key));
    this.#terminal.onData((data) => {
      const typed = data === pressed || !data.startsWith(ESC) || data.startsWith(PASTE_START);
      pressed = undefined;
      (typed ? onInput : report)(encoder.encode(data));
    });
    this.#terminal.onBinary((data) => {
      report(Uint8Array.from(data, (byte) => byte.charCodeAt(0)));
    });
  }
}
