/** Carries calls as gRPC, on as many connections as they need. */

import { isIP } from "node:net";
import { checkServerIdentity } from "node:tls";
import { fromBinary, toBinary } from "@bufbuild/protobuf";
import type { DescMessage, Message, MessageShape } from "@bufbuild/protobuf";
import * as grpc from "@grpc/grpc-js";
import { onAbort } from "../calls/aborting.js";
import type { Call, Channel } from "../calls/call.js";
import { isLocal, type Endpoint } from "../calls/endpoint.js";
import { present, type Transport } from "../calls/transport.js";
import type { Grant } from "../calls/retries.js";
import type { SandmeshError } from "../errors.js";
import * as limits from "../limits.js";
import { DETAILS_TRAILER, errorFromCall, unreachable } from "../messages/status.js";

const OPTIONS: grpc.ChannelOptions = {
  "grpc.max_receive_message_length": limits.MAX_REPLY_BYTES,
  "grpc-node.flow_control_window": limits.FLOW_WINDOW_BYTES,
  // A restarted gateway must be found at once, not after gRPC's two-minute backoff.
  "grpc.initial_reconnect_backoff_ms": 100,
  "grpc.max_reconnect_backoff_ms": 200,
  "grpc.dns_min_time_between_resolutions_ms": 1000,
  // Only a ping finds a gateway that has vanished. A write to a process has no deadline.
  "grpc.keepalive_time_ms": 10_000,
  "grpc.keepalive_timeout_ms": 20_000,
  // So that each `grpc.Client` has a connection of its own.
  "grpc.use_local_subchannel_pool": 1,
  "grpc.service_config_disable_resolution": 1,
  "grpc.enable_retries": 0,
  "grpc.enable_channelz": 0,
};

/** A call whose replies are read one at a time, by one reader. Its signal cancels it. */
export class Replies<Reply> implements AsyncIterable<Reply> {
  readonly #stream: grpc.ClientReadableStream<Reply>;
  readonly #signal: AbortSignal;
  #end: { error?: SandmeshError } | undefined;
  #wake: (() => void) | undefined;

  constructor(
    stream: grpc.ClientReadableStream<Reply>,
    signal: AbortSignal,
    explain: (status: grpc.StatusObject) => SandmeshError,
  ) {
    this.#stream = stream;
    this.#signal = signal;
    // Node's own iterator would drop the replies that came just before an error.
    stream.on("error", () => undefined);
    stream.on("readable", () => this.#wake?.());
    stream.on("status", (status: grpc.StatusObject) => {
      this.#end = status.code === grpc.status.OK ? {} : { error: explain(status) };
      this.#wake?.();
    });
  }

  get hasEnded(): boolean {
    return this.#end !== undefined || this.#signal.aborted;
  }

  /** Returns the next reply, or `undefined` once the call has ended well. */
  async receive(): Promise<Reply | undefined> {
    for (;;) {
      this.#signal.throwIfAborted();
      const reply = this.#stream.read() as Reply | null;
      if (reply !== null) return reply;
      if (this.#end?.error) throw this.#end.error;
      if (this.#end) return undefined;
      await new Promise<void>((resolve) => (this.#wake = resolve));
    }
  }

  async *[Symbol.asyncIterator](): AsyncGenerator<Reply, void> {
    for (let reply; (reply = await this.receive()) !== undefined;) yield reply;
  }
}

/** A call that streams both ways. */
export class Duplex<Reply> extends Replies<Reply> {
  readonly #requests: grpc.ClientDuplexStream<Message, Reply>;

  constructor(
    stream: grpc.ClientDuplexStream<Message, Reply>,
    signal: AbortSignal,
    explain: (status: grpc.StatusObject) => SandmeshError,
  ) {
    super(stream, signal, explain);
    this.#requests = stream;
  }

  /** Sends a request. Returns false if the call has ended; `receive` then says why. */
  async send(request: Message): Promise<boolean> {
    if (this.hasEnded) return false;
    await new Promise<void>((resolve) => {
      const done = () => resolve(void this.#requests.off("status", done));
      this.#requests.on("status", done).write(request, done);
    });
    return !this.hasEnded;
  }

  /** Ends the requests. Replies still come. */
  finish(): void {
    this.#requests.end();
  }
}

/** Opens a two-way call, and sends the request of `call` as its first. */
export function openDuplex<O extends DescMessage>(
  transport: Transport,
  call: Call<O>,
  grant: Grant,
  signal: AbortSignal,
): Duplex<MessageShape<O>> {
  return (transport.channel as GrpcChannel).duplex(call, present(call, grant), signal);
}

export class GrpcChannel implements Channel {
  readonly #endpoint: Endpoint;
  readonly #roots: string | undefined;
  readonly #connections: { client: grpc.Client; calls: number }[] = [];

  constructor(endpoint: Endpoint, roots: string | undefined) {
    this.#endpoint = endpoint;
    this.#roots = roots;
  }

  async unary<O extends DescMessage>(call: Call<O>, token: string, signal: AbortSignal) {
    type Answer = [grpc.ServiceError | null, MessageShape<O>?];
    const [error, reply] = await new Promise<Answer>((resolve) =>
      this.#open(signal, (client) =>
        client.makeUnaryRequest(...codec(call), call.request, metadata(token), (...answer) =>
          resolve(answer),
        ),
      ),
    );
    signal.throwIfAborted();
    if (error) throw this.#explain(error);
    return reply as MessageShape<O>;
  }

  stream<O extends DescMessage>(call: Call<O>, token: string, signal: AbortSignal) {
    const stream = this.#open(signal, (client) =>
      client.makeServerStreamRequest(...codec(call), call.request, metadata(token)),
    );
    return new Replies(stream, signal, this.#explain);
  }

  duplex<O extends DescMessage>(call: Call<O>, token: string, signal: AbortSignal) {
    const stream = this.#open(signal, (client) =>
      client.makeBidiStreamRequest(...codec(call), metadata(token)),
    );
    stream.write(call.request);
    return new Duplex(stream, signal, this.#explain);
  }

  close(): void {
    for (const { client } of this.#connections.splice(0)) client.close();
  }

  /** Starts a call on the first connection that has room, and cancels it when `signal` aborts. */
  #open<C extends grpc.ClientUnaryCall>(signal: AbortSignal, start: (client: grpc.Client) => C): C {
    signal.throwIfAborted();
    const all = this.#connections;
    let connection = all.find(({ calls }) => calls < limits.CALLS_PER_CONNECTION);
    if (!connection && all.length < limits.MAX_CONNECTIONS) {
      all.push((connection = { client: this.#connect(), calls: 0 }));
    }
    const chosen = connection ?? all.reduce((a, b) => (a.calls <= b.calls ? a : b));
    const call = start(chosen.client);
    chosen.calls++;
    const stop = onAbort(signal, () => call.cancel());
    call.on("status", () => {
      chosen.calls--;
      stop();
    });
    return call;
  }

  #connect(): grpc.Client {
    const { secure, host, authority, tlsName } = this.#endpoint;
    // A proxy's loopback is not ours, and must not see a local stack's key.
    const options = { ...OPTIONS, "grpc.enable_http_proxy": Number(!isLocal(this.#endpoint)) };
    // With its scheme, so that a host named `unix` is still a host.
    const target = `dns:${authority}`;
    if (!secure) return new grpc.Client(target, grpc.credentials.createInsecure(), options);
    const name = tlsName ?? host.replace(/^\[|\]$/g, "");
    const roots = this.#roots === undefined ? null : Buffer.from(this.#roots);
    const credentials = grpc.credentials.createSsl(roots, null, null, {
      checkServerIdentity: (_, certificate) => checkServerIdentity(name, certificate),
    });
    // gRPC always sends a server name, and newer Nodes refuse an address as one.
    const serverName = isIP(name) ? "sandmesh.invalid" : name;
    return new grpc.Client(target, credentials, {
      ...options,
      "grpc.ssl_target_name_override": serverName,
    });
  }

  readonly #explain = ({ code, details, metadata }: grpc.StatusObject): SandmeshError => {
    const { url, secure } = this.#endpoint;
    const [trailer] = metadata.get(DETAILS_TRAILER) as Buffer[];
    if (trailer || !/^(No connection established|Name resolution failed)/.test(details)) {
      return errorFromCall(url, code, details, trailer);
    }
    const cause = details.replace(/^.*Last error: (Error: )?|\.? Resolution note:.*$/gs, "");
    if (/does not match certificate/.test(cause)) {
      return unreachable(url, "its certificate is for another name", "check the URL");
    }
    if (/self.signed|unable to (verify|get)|signature failure/.test(cause)) {
      return unreachable(url, "its certificate is not trusted", "set SANDMESH_CA_FILE to its CA");
    }
    const fix = isLocal(this.#endpoint) ? "start it with `sudo sandmesh up`" : "check the URL";
    const mayHaveTls = !secure && !/ECONNREFUSED|Name resolution/.test(cause);
    return unreachable(url, cause, mayHaveTls ? `${fix}, or if it has TLS, use https` : fix);
  };
}

/** Returns a call's path, and how to write its requests and read its replies. */
function codec<O extends DescMessage>({ method }: Call<O>) {
  const write = (request: Message) => {
    const { buffer, byteOffset, length } = toBinary(method.input, request);
    return Buffer.from(buffer, byteOffset, length);
  };
  // Not from the `Buffer` itself, so that bytes in replies are plain arrays, as in a browser.
  const read = ({ buffer, byteOffset, length }: Buffer) =>
    fromBinary(method.output, new Uint8Array(buffer, byteOffset, length));
  return [`/${method.parent.typeName}/${method.name}`, write, read] as const;
}

function metadata(token: string): grpc.Metadata {
  const headers = new grpc.Metadata();
  if (token) headers.set("authorization", `Bearer ${token}`);
  return headers;
}
