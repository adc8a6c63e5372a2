/** Reads a growing log: by a stream while this tab holds the lease, and otherwise by polling. */

import {
  AuthenticationError,
  CapacityError,
  type Chunk,
  type Process,
  StateError,
  UnavailableError,
} from "sandmesh";

import { pause, shown } from "../server/attention";
import type { Lease } from "../server/lease";

export interface Log {
  /** Without `follow`, it ends with what is there now. */
  read(offset: number, follow: boolean, signal: AbortSignal): AsyncIterable<Omit<Chunk, "gap">>;
  /** Whether it is known to grow no more. */
  isComplete(): boolean;
  /** How long to wait after this many polls in a row that found nothing. */
  pollMs(empty: number): number;
}

export interface Following {
  offset: number;
  signal: AbortSignal;
  lease?: Lease;
  /** Whether it has just begun, so that even its first bytes are not old. */
  isNew?: boolean;
  /** `old` bytes were written before the page was looking. Reading waits for a promise. */
  onChunk(chunk: Omit<Chunk, "gap">, old: boolean): Promise<void> | void;
}

const RETRY_MS = 1000;
// Chunks that have arrived already come with no break, in which the page could answer a click.
const BUSY_MS = 30;
const [FASTEST_POLL_MS, SLOWEST_POLL_MS] = [200, 2000];

/**
 * A command's output. A poll neither wakes its sandbox nor, unless there are new bytes, counts as
 * activity. A stream does both, so the SDK must never attach one again by itself.
 */
export function outputOf(process: Process): Log {
  return {
    read: (offset, follow, signal) => process.output({ offset, follow, reattach: false, signal }),
    isComplete: () => process.info.outcome !== undefined,
    pollMs: (empty) => Math.min(FASTEST_POLL_MS * 1.3 ** empty, SLOWEST_POLL_MS),
  };
}

/** Whether to try again. After a refused token, the next try waits for a new login. */
export function isPassing(error: unknown): boolean {
  if (error instanceof CapacityError) return error.reason === "RATE_LIMITED";
  return error instanceof UnavailableError || error instanceof AuthenticationError;
}

/** Resolves at the log's end, or when the signal aborts. It reads nothing in a hidden tab. */
export async function follow(log: Log, following: Following): Promise<void> {
  const { signal, lease } = following;
  const stores = lease ? [shown, lease.held] : [shown];
  let { offset } = following;
  let old = !following.isNew;
  let empty = 0;

  const read = async (streams: boolean, until: AbortSignal) => {
    let rested = performance.now();
    for await (const chunk of log.read(offset, streams, until)) {
      await following.onChunk(chunk, old);
      offset = chunk.offset + chunk.data.length;
      empty = 0;
      if (performance.now() - rested > BUSY_MS) {
        await pause(0, signal);
        rested = performance.now();
      }
    }
  };

  while (!signal.aborted) {
    if (!shown.get()) {
      old = true;
      await pause(Infinity, signal, shown);
      continue;
    }
    const streams = !old && lease?.held.get();
    try {
      if (streams && lease) {
        if (await lease.during((held) => read(true, held))) return;
        continue;
      }
      const wasComplete = log.isComplete();
      await read(false, signal);
      if (wasComplete) return;
      old = false;
      if (!log.isComplete() && !lease?.held.get())
        await pause(log.pollMs(empty++), signal, ...stores);
    } catch (error) {
      if (signal.aborted) return;
      if (!isPassing(error) && !(streams && error instanceof StateError)) throw error;
      // Its sandbox may just have been parked.
      lease?.release();
      old = true;
      await pause(RETRY_MS, signal);
    }
  }
}
