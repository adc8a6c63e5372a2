import { Store } from "../components/store";
import { shown } from "./attention";

/** When a tab took the lease, or `null` when it gives it up. */
type Message = number | null;

/**
 * A right that one tab has at a time: the last that took it. A hidden tab gives it up.
 *
 * A browser has six HTTP/1.1 connections to a host for all its tabs, so only the holder may keep a
 * stream open. Web Locks would not do, since plain HTTP lacks them.
 */
export class Lease {
  readonly held = new Store(false);
  readonly #channel: BroadcastChannel;
  readonly #closed: AbortSignal;
  #since = 0;

  /** With `eager`, this tab takes it whenever it is free, and whenever the tab gets the focus. */
  constructor(name: string, signal: AbortSignal, { eager }: { eager: boolean }) {
    this.#closed = signal;
    this.#channel = new BroadcastChannel(`sandmesh.lease.${name}`);
    const volunteer = () => {
      if (eager) this.take();
    };
    this.#channel.onmessage = ({ data }: MessageEvent<Message>) => {
      if (data === null) volunteer();
      else if (data > this.#since) this.held.set(false);
    };
    const unsubscribe = shown.subscribe(() => (shown.get() ? volunteer() : this.release()));
    addEventListener("focus", volunteer, { signal });
    addEventListener("pagehide", () => this.release(), { signal });
    signal.addEventListener("abort", () => {
      unsubscribe();
      this.release();
      this.#channel.close();
    });
    volunteer();
  }

  take(): void {
    if (this.held.get() || !shown.get() || this.#closed.aborted) return;
    // The fraction settles a tie.
    this.#since = Date.now() + Math.random();
    this.#channel.postMessage(this.#since satisfies Message);
    this.held.set(true);
  }

  release(): void {
    if (!this.held.get()) return;
    this.#channel.postMessage(null satisfies Message);
    this.held.set(false);
  }

  /** Runs `work` until it ends or the lease is lost, and returns whether it ended. */
  async during(work: (signal: AbortSignal) => Promise<void>): Promise<boolean> {
    const lost = new AbortController();
    const unsubscribe = this.held.subscribe(() => lost.abort());
    try {
      await work(lost.signal);
      return true;
    } catch (error) {
      if (lost.signal.aborted) return false;
      throw error;
    } finally {
      unsubscribe();
    }
  }
}
