/** Carries calls as gRPC-Web. */

import type {
  DescMessage,
  DescMethodServerStreaming,
  DescMethodUnary,
  MessageShape,
} from "@bufbuild/protobuf";
import { ConnectError, decodeBinaryHeader, type Transport } from "@connectrpc/connect";
import { createGrpcWebTransport } from "@connectrpc/connect-web";
import type { Call, Channel } from "../calls/call.js";
import { SandmeshError } from "../errors.js";
import { DETAILS_TRAILER, errorFromCall, unreachable } from "../messages/status.js";

/** Returns a `fetch` whose failure to get any answer is an `UnavailableError`. */
export function reaching(send: typeof fetch): typeof fetch {
  return async (url, request) => {
    try {
      return await send(url, request);
    } catch (error) {
      request?.signal?.throwIfAborted();
      // A browser tells a page nothing of why, so a refused origin looks like an outage.
      const fix = "check the URL, and that SANDMESH_BROWSER_ORIGINS allows this page's origin";
      throw unreachable(new URL(url as string).origin, String(error), fix);
    }
  };
}

export function authorization(token: string): Record<string, string> {
  return token ? { authorization: `Bearer ${token}` } : {};
}

export class WebChannel implements Channel {
  readonly #url: string;
  readonly #web: Transport;

  constructor(url: string, send: typeof fetch) {
    this.#url = url;
    this.#web = createGrpcWebTransport({ baseUrl: url, fetch: send });
  }

  async unary<O extends DescMessage>(call: Call<O>, token: string, signal: AbortSignal) {
    const method = call.method as DescMethodUnary;
    try {
      const headers = authorization(token);
      const reply = await this.#web.unary(method, signal, undefined, headers, call.request);
      return reply.message as MessageShape<O>;
    } catch (error) {
      throw this.#translate(error, signal);
    }
  }

  async *stream<O extends DescMessage>(call: Call<O>, token: string, signal: AbortSignal) {
    const method = call.method as DescMethodServerStreaming;
    const requests = (async function* () {
      yield await Promise.resolve(call.request);
    })();
    try {
      const headers = authorization(token);
      const reply = await this.#web.stream(method, signal, undefined, headers, requests);
      yield* reply.message as AsyncIterable<MessageShape<O>>;
    } catch (error) {
      throw this.#translate(error, signal);
    }
  }

  close(): void {
    // The browser owns the connections.
  }

  #translate(error: unknown, signal: AbortSignal): SandmeshError {
    signal.throwIfAborted();
    const { code, rawMessage, metadata, cause } = ConnectError.from(error);
    if (cause instanceof SandmeshError) return cause;
    const details = metadata.get(DETAILS_TRAILER);
    const status = details === null ? undefined : decodeBinaryHeader(details);
    return errorFromCall(this.#url, code, rawMessage, status);
  }
}
