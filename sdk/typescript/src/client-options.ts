/** What a client is made from. */

import type { AuthenticationError } from "./errors.js";
import type { SandboxSession } from "./records/index.js";

export interface ClientOptions {
  /** In Node, by default `SANDMESH_URL` or the local profile's. In a browser, the page's origin. */
  url?: string;
  /** In Node, by default `SANDMESH_API_KEY`, or the profile's if `url` is the profile's. */
  apiKey?: string;
  /**
   * A login's token, used instead of a key.
   *
   * A function is asked before each attempt, so a new login can take over the client's handles.
   * When a token is refused, it is asked with the error; if it then gives another, the call goes on.
   */
  accessToken?: string | ((refused?: AuthenticationError) => string | Promise<string>);
  /** The data plane's address, in place of the one in each session. For a tunnel. */
  dataUrl?: string;
  /** How long to retry a call while the service is unavailable; 60 seconds by default. */
  retryTimeoutMs?: number;
  /** In Node: the roots to trust for `https` instead of the public ones. Or `SANDMESH_CA_FILE`. */
  caFile?: string;
  /** In a browser: makes every request, in place of the global `fetch`. */
  fetch?: typeof fetch;
}

type Given = Pick<SandboxSession, "id" | "url" | "token">;
/** A session, or a function that gets one, and a new one whenever its token has expired. */
export type SessionSource = Given | (() => Given | Promise<Given>);
