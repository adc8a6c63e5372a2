/** A proxy before the real stack that records calls, and fakes faults on request. */

import { once } from "node:events";
import * as http2 from "node:http2";
import type { AddressInfo } from "node:net";
import type { TestContext } from "node:test";
import { Client, type ClientOptions } from "sandmesh";
import { setting } from "./stack.js";

/** `pass` sends the call on to the stack. Its filter may change or drop each piece of the reply. */
export type Fault = (
  stream: http2.ServerHttp2Stream,
  pass: (filter?: (data: Buffer) => Buffer | undefined) => void,
) => void;

const GRPC = { ":status": 200, "content-type": "application/grpc" };
const ignore = () => undefined;

function varint(value: number): Buffer {
  if (value < 128) return Buffer.of(value);
  return Buffer.concat([Buffer.of((value % 128) | 128), varint(Math.floor(value / 128))]);
}

/** Encodes a protobuf message from its fields' numbers and values. */
export function message(...fields: [number, number | string | Uint8Array][]): Buffer {
  const parts = fields.flatMap(([number, value]) =>
    typeof value === "number"
      ? [varint(number * 8), varint(value)]
      : [varint(number * 8 + 2), varint(Buffer.byteLength(value)), Buffer.from(value)],
  );
  return Buffer.concat(parts);
}

/** Answers with these messages, in the stack's place. */
export const answer =
  (...messages: Buffer[]): Fault =>
  (stream) => {
    stream.respond(GRPC, { waitForTrailers: true });
    stream.on("wantTrailers", () => stream.sendTrailers({ "grpc-status": 0 }));
    for (const each of messages) {
      const prefix = Buffer.alloc(5);
      prefix.writeUInt32BE(each.length, 1);
      stream.write(Buffer.concat([prefix, each]));
    }
    stream.end();
  };

/** Refuses the call with an error in the API's shape. */
export const refuse =
  (code: number, reason: string, retryMs?: number): Fault =>
  (stream) => {
    const detail = (type: string, value: Buffer): [number, Buffer] => [
      3,
      message([1, `type.googleapis.com/google.rpc.${type}`], [2, value]),
    ];
    const details = [detail("ErrorInfo", message([1, reason]))];
    if (retryMs) details.push(detail("RetryInfo", message([1, message([2, retryMs * 1e6])])));
    const status = message([1, code], [2, reason], ...details).toString("base64");
    const headers = { ...GRPC, "grpc-status": code, "grpc-status-details-bin": status };
    stream.respond(headers, { endStream: true });
  };

export const httpStatus =
  (status: number): Fault =>
  (stream) =>
    stream.respond({ ":status": status }, { endStream: true });

/** Resets the call once more than `bytes` of its reply have come. With 0, the reply is lost. */
export const cutAfter =
  (bytes: number): Fault =>
  (stream, pass) => {
    let left = bytes;
    pass((data) => {
      if (left >= 0 && data.length > left) {
        stream.write(data.subarray(0, left), () => stream.destroy(new Error("cut")));
      }
      return (left -= data.length) < 0 ? undefined : data;
    });
  };

/** Lets the call take effect, calls `then`, and never passes its reply on. */
export const withhold =
  (then: () => void): Fault =>
  (_, pass) =>
    pass(() => void then());

export class FaultyProxy {
  /** Each call's method and token, and the bytes of its requests. */
  readonly calls: { method: string; token?: string; body: Buffer[] }[] = [];
  readonly sessions = new Set<http2.ServerHttp2Session>();
  open = 0;
  readonly #faults = new Map<string, Fault[]>();

  /** Returns a proxy, and a client whose calls on both planes go through it. */
  static async start(t: TestContext, options: ClientOptions = {}) {
    const proxy = new FaultyProxy();
    const url = await proxy.#listen(t, setting("URL"));
    const dataUrl = await proxy.#listen(t, setting("DATA_URL"));
    const client = new Client({ url, dataUrl, apiKey: setting("API_KEY"), ...options });
    t.after(() => client.close());
    return { proxy, client, box: client.sandbox(setting("SANDBOX")) };
  }

  /** Has the next calls of a method meet these faults, one each. */
  inject(method: string, ...faults: Fault[]): void {
    this.#faults.set(method, faults);
  }

  /** Returns the methods that were called since it was last asked. */
  take(): string[] {
    return this.calls.splice(0).map(({ method }) => method);
  }

  async #listen(t: TestContext, target: string): Promise<string> {
    const upstream = http2.connect(target).on("error", ignore);
    const server = http2.createServer({ settings: { maxConcurrentStreams: 100 } });
    server.on("session", (session) => this.sessions.add(session.on("error", ignore)));
    server.on("stream", (stream, headers) => this.#serve(stream, headers, upstream));
    t.after(() => {
      server.close();
      for (const session of [upstream, ...this.sessions]) session.destroy();
    });
    await once(server.listen(0, "127.0.0.1"), "listening");
    return `http://127.0.0.1:${(server.address() as AddressInfo).port}`;
  }

  #serve(
    stream: http2.ServerHttp2Stream,
    headers: http2.IncomingHttpHeaders,
    upstream: http2.ClientHttp2Session,
  ): void {
    const method = headers[":path"]?.split("/")[2] ?? "";
    const body: Buffer[] = [];
    this.calls.push({ method, token: headers.authorization, body });
    this.open++;
    stream.on("error", ignore).on("close", () => this.open--);
    stream.on("data", (data: Buffer) => body.push(data));
    const pass: Parameters<Fault>[1] = (filter = (data) => data) => {
      const cancel = new AbortController();
      const request = upstream.request(headers, { signal: cancel.signal }).on("error", ignore);
      let [trailers, isWhole] = [{}, true];
      stream.on("close", () => cancel.abort()).pipe(request);
      stream.on("wantTrailers", () => stream.sendTrailers(trailers));
      request.on("trailers", (given: object) => (trailers = given));
      request.on("response", (given) => {
        if (stream.closed || stream.destroyed) return;
        const endStream = "grpc-status" in given;
        stream.respond(given, { endStream, waitForTrailers: !endStream });
      });
      request.on("data", (data: Buffer) => {
        const passed = filter(data);
        if (passed) stream.write(passed);
        else isWhole = false;
      });
      request.on("end", () => isWhole && stream.end());
    };
    (this.#faults.get(method)?.shift() ?? (() => pass()))(stream, pass);
  }
}
