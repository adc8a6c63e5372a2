import type { Process } from "sandmesh";

import { randomText } from "../login/oidc";
import { isPassing } from "../output/follow";
import { pause } from "../server/attention";

// A guest that asks questions and never reads would otherwise grow the queue without end.
const MAX_QUEUED_BYTES = 1 << 20;
const RETRY_MS = 1000;
const NEVER = new AbortController().signal;

/** Sends a terminal's input in order and exactly once, however long an outage or a login takes. */
export class InputQueue {
  readonly #process: Process;
  readonly #onError: (error: unknown) => void;
  #queued: Uint8Array[] = [];
  #size = 0;
  #isSending = false;

  constructor(process: Process, onError: (error: unknown) => void) {
    this.#process = process;
    this.#onError = onError;
  }

  /** Returns whether there was room. */
  add(data: Uint8Array): boolean {
    if (this.#size + data.length > MAX_QUEUED_BYTES) return false;
    this.#queued.push(data);
    this.#size += data.length;
    if (!this.#isSending) void this.#drain();
    return true;
  }

  async #drain() {
    this.#isSending = true;
    while (this.#size) {
      const batch = new Uint8Array(this.#size);
      this.#queued.reduce((at, piece) => (batch.set(piece, at), at + piece.length), 0);
      [this.#queued, this.#size] = [[], 0];
      await this.#send(batch).catch(this.#onError);
    }
    this.#isSending = false;
  }

  async #send(batch: Uint8Array) {
    const requestId = randomText();
    for (;;) {
      try {
        return await this.#process.write(batch, { requestId });
      } catch (error) {
        if (!isPassing(error)) throw error;
        await pause(RETRY_MS, NEVER);
      }
    }
  }
}
