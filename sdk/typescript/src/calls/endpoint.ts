/** A server's address. */

import { ConfigurationError } from "../errors.js";

export const DEFAULT_URL = "http://127.0.0.1:7070";

export interface Endpoint {
  /** Its origin. */
  url: string;
  secure: boolean;
  /** An IPv6 address has its brackets. */
  host: string;
  /** `host:port`, also where the port is the scheme's own. */
  authority: string;
  /** The name that its certificate must be for, if that is not `host`. */
  tlsName?: string;
}

/** Parses the origin of a URL or a bare `host:port`. `source` names it in an error. */
export function parseEndpoint(text: string, source: string): Endpoint {
  const whole = text.includes("://") ? text.trim() : `http://${text.trim()}`;
  const url = URL.canParse(whole) ? new URL(whole) : undefined;
  if (!url || !/^https?:$/.test(url.protocol) || url.username || url.password) {
    // The text is not quoted: a misplaced key or password must not reach a log.
    throw new ConfigurationError(`${source} is not a URL such as ${DEFAULT_URL}`);
  }
  const secure = url.protocol === "https:";
  const authority = `${url.hostname}:${url.port || (secure ? 443 : 80)}`;
  return { url: url.origin, secure, host: url.hostname, authority };
}

/** Whether it is this machine. `URL` has already given each address its one usual spelling. */
export function isLocal({ host }: Endpoint): boolean {
  return (
    /(^|\.)localhost\.?$/.test(host) ||
    /^(127(\.\d+){3}|0\.0\.0\.0|\[::1?\]|\[::ffff:(7f..:\w+|0:0)\])$/.test(host)
  );
}
