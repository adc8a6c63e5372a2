import { ConfigurationError, type Process, StateError } from "sandmesh";

import { messageOf } from "../components/Notice";
import { toast } from "../components/Toasts";
import { follow, outputOf } from "../output/follow";
import { Lease } from "../server/lease";
import { Emulator } from "./emulator";
import { InputQueue } from "./input";

// Enough to fill the scrollback.
const REPLAY_BYTES = 512 << 10;
// A stream keeps the sandbox from going idle, so it lasts only this long after the last key.
const STREAM_MS = 60_000;
// A window that is being dragged changes its size many times a second.
const RESIZE_MS = 100;
const CTRL_C = 3;

export interface Attachment {
  parent: HTMLElement;
  process: Process;
  /** Whether this tab has just started it. */
  isNew: boolean;
  isRunning: () => boolean;
  onLeave: () => void;
  signal: AbortSignal;
}

function report(error: unknown) {
  const hasEnded = error instanceof StateError && error.reason === "INPUT_CLOSED";
  const hasLoggedOut = error instanceof ConfigurationError && error.reason === "CLIENT_CLOSED";
  if (!hasEnded && !hasLoggedOut) toast(`The terminal: ${messageOf(error)}`, "bad");
}

/** Joins an emulator to a process, until that ends or the signal aborts. Only a key is activity. */
export async function attach({ parent, process, isNew, isRunning, onLeave, signal }: Attachment) {
  const input = new InputQueue(process, report);
  const stream = new Lease("terminal", signal, { eager: false });
  // Of several tabs on one terminal, only one may answer the guest's questions and set its size.
  // An answer is input, which may wake the sandbox, so a tab that only watches gives none.
  const voice = new Lease(process.id, signal, { eager: false });
  const isLive = () => isRunning() && !process.info.outcome;
  let quiet: ReturnType<typeof setTimeout> | undefined;
  let resizing: ReturnType<typeof setTimeout> | undefined;
  let sentSize = "";
  let drawFrom = 0;

  /** Leaves undrawn the backlog of a flood that the user has stopped, all but its end. */
  async function skipBacklog() {
    await process.refresh({ signal });
    drawFrom = process.info.outputSize - REPLAY_BYTES;
  }

  function resize() {
    const { rows, columns } = emulator.size;
    if (`${rows} ${columns}` === sentSize || !isLive() || !voice.held.get()) return;
    sentSize = `${rows} ${columns}`;
    // A failure is mended at the next key.
    process.resize(rows, columns, { signal }).catch(() => (sentSize = ""));
  }

  function engage() {
    voice.take();
    stream.take();
    resize();
    clearTimeout(quiet);
    quiet = setTimeout(() => stream.release(), STREAM_MS);
  }

  const emulator = new Emulator(parent, {
    onLeave,
    onInput(data) {
      if (process.info.outcome) return;
      if (!isRunning()) return toast("Wake the sandbox before you type.", "info");
      engage();
      // After a failure, all of it is drawn.
      if (data[0] === CTRL_C) skipBacklog().catch(() => undefined);
      if (!input.add(data))
        toast("The terminal has too much input waiting, and did not take this.", "bad");
    },
    onReport(data) {
      if (isLive() && voice.held.get()) input.add(data);
    },
    onResize() {
      clearTimeout(resizing);
      // Until its first key, a tab only watches.
      if (sentSize) resizing = setTimeout(resize, RESIZE_MS);
    },
  });
  const unsubscribe = voice.held.subscribe(() => {
    // Another tab may give it another size.
    if (!voice.held.get()) sentSize = "";
  });
  signal.addEventListener("abort", () => {
    clearTimeout(quiet);
    clearTimeout(resizing);
    unsubscribe();
    emulator.dispose();
  });
  // For programs that read the mouse.
  parent.addEventListener("pointerdown", () => voice.take(), { capture: true, signal });
  emulator.focus();
  if (isNew) engage();

  await follow(outputOf(process), {
    offset: Math.max(0, process.info.outputSize - REPLAY_BYTES),
    signal,
    lease: stream,
    isNew,
    onChunk: ({ data, offset }, old) =>
      offset + data.length > drawFrom ? emulator.show(data, old) : undefined,
  });
}
