import { Client, type ClientOptions } from "sandmesh";

import { Store } from "../components/store";

/** The origin that is not answering, if there is one. */
export const outage = new Store<string | undefined>(undefined);

// Longer than any wait between two retries. After it, nothing is asking any more.
const FORGET_MS = 10_000;
// Longer than a gateway's restart, and short enough that a form gets its error.
const RETRY_MS = 30_000;
const PROXY_FAILURES = [502, 503, 504];
const failing = new Map<string, ReturnType<typeof setTimeout>>();

function note(origin: string, failed: boolean) {
  clearTimeout(failing.get(origin));
  if (failed) failing.set(origin, setTimeout(note, FORGET_MS, origin, false));
  else failing.delete(origin);
  outage.set(failing.has(location.origin) ? location.origin : failing.keys().next().value);
}

const watchedFetch: typeof fetch = async (url, request) => {
  const { origin } = new URL(url as string);
  try {
    const response = await fetch(url, request);
    note(origin, PROXY_FAILURES.includes(response.status));
    return response;
  } catch (error) {
    if (!request?.signal?.aborted) note(origin, true);
    throw error;
  }
};

/** Makes a client of the page's own gateway, whose failures to connect show as an outage. */
export function connect(accessToken?: ClientOptions["accessToken"]): Client {
  return new Client({ accessToken, fetch: watchedFetch, retryTimeoutMs: RETRY_MS });
}
