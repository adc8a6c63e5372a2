/** Decides whether and when to try a call again. */

import { AuthenticationError, SandmeshError, UnavailableError } from "../errors.js";
import * as limits from "../limits.js";
import { TEMPLATE_BUILDING } from "../messages/status.js";
import { sleep, type Signal } from "./aborting.js";

/** What one attempt presents. */
export interface Grant {
  token: string;
  /** On the data plane, the session that the token is for. */
  sessionId?: string;
}

/** A source of bearer tokens. */
export interface Credential {
  grant(signal: Signal): Promise<Grant>;
  /** Forgets a grant that was refused, and says whether another is worth trying. */
  replace(
    refused: Grant,
    error: AuthenticationError,
    wasAttached: boolean,
    signal: Signal,
  ): Promise<boolean>;
}

/** Returns when to renew a token. With a clock that is far ahead, each would arrive stale. */
export function renewTime(expireTime: Date): number {
  const margin = limits.TOKEN_MARGIN_MS;
  return Math.max(expireTime.getTime() - margin, Date.now() + margin);
}

/** Whether to retry. A lack of capacity is not retried: waiting is the caller's choice. */
function isTransient(error: SandmeshError): boolean {
  if (error.reason === TEMPLATE_BUILDING) return false;
  return error instanceof UnavailableError || error.reason === "RATE_LIMITED";
}

/** The backoff and the current token of one call, across its attempts. */
export class Retries {
  readonly #credential: Credential | undefined;
  readonly #windowMs: (error: SandmeshError) => number;
  readonly #signal: AbortSignal;
  #grant: Grant | undefined;
  #failures = 0;
  #failingSince = 0;
  #hasReplacedToken = false;
  #wasAnswered = false;

  constructor(
    credential: Credential | undefined,
    windowMs: (error: SandmeshError) => number,
    signal: AbortSignal,
  ) {
    this.#credential = credential;
    this.#windowMs = windowMs;
    this.#signal = signal;
  }

  /** Returns what the next attempt presents. */
  async grant(): Promise<Grant> {
    this.#grant = undefined;
    this.#grant = await this.#credential?.grant(this.#signal);
    this.#signal.throwIfAborted();
    return this.#grant ?? { token: "" };
  }

  /** Starts afresh, since a stream has had an answer. */
  answered(): void {
    this.#failures = 0;
    this.#hasReplacedToken = false;
    this.#wasAnswered = true;
  }

  /** Waits until the next attempt is due, or throws if the call must not be tried again. */
  async waitOrThrow(error: unknown): Promise<void> {
    this.#signal.throwIfAborted();
    if (error instanceof AuthenticationError && this.#grant && !this.#hasReplacedToken) {
      this.#hasReplacedToken = true;
      const refused = this.#grant;
      if (await this.#credential?.replace(refused, error, this.#wasAnswered, this.#signal)) return;
    }
    if (!(error instanceof SandmeshError && isTransient(error))) throw error;
    if (this.#failures === 0) this.#failingSince = performance.now();
    const doubled = limits.FIRST_BACKOFF_MS * 2 ** this.#failures++;
    const least = Math.max(
      (error.retryAfter ?? 0) * 1000,
      Math.min(doubled, limits.LONGEST_BACKOFF_MS),
    );
    const delay = least * (1 + Math.random() * limits.JITTER);
    if (performance.now() + delay > this.#failingSince + this.#windowMs(error)) throw error;
    await sleep(delay, this.#signal);
  }
}
