/** The client's settings and means in a browser. */

import { sha256 } from "@noble/hashes/sha2.js";
import { bytesToHex } from "@noble/hashes/utils.js";
import { parseEndpoint } from "../calls/endpoint.js";
import type { ClientOptions } from "../client-options.js";
import { invalid } from "../messages/checks.js";
import type { Platform } from "../platform.js";
import { reaching, WebChannel } from "./channel.js";
import { put } from "./uploads.js";

export function browserPlatform(options: ClientOptions): Platform {
  const { url = globalThis.location?.origin ?? "", dataUrl, apiKey = "", accessToken } = options;
  if (options.caFile !== undefined) throw invalid("caFile", "a browser chooses what it trusts");
  const send = reaching(options.fetch ?? ((...request) => fetch(...request)));
  return {
    endpoint: parseEndpoint(url, "url"),
    dataEndpoint: dataUrl === undefined ? undefined : parseEndpoint(dataUrl, "dataUrl"),
    apiKey: accessToken === undefined ? apiKey.trim() : "",
    keyAdvice: "pass an accessToken from login, or use attach with a session",
    channel: (endpoint) => new WebChannel(endpoint.url, send),
    // Web Crypto hashes only whole buffers, and only in a page that came over HTTPS.
    sha256() {
      const hash = sha256.create();
      return { update: (data) => hash.update(data), hex: () => bytesToHex(hash.clone().digest()) };
    },
    upload: (...upload) => put(send, ...upload),
  };
}
