/** What a client shares with its handles: transports, the credential, and operations. */

import { fromBinary } from "@bufbuild/protobuf";
import type { DescMessage, MessageShape } from "@bufbuild/protobuf";
import { ConfigurationError } from "../errors.js";
import type { Operation, OperationSchema } from "../gen/google/longrunning/operations_pb.js";
import { OperationMetadataSchema, OperationService } from "../gen/sandmesh/v1/operations_pb.js";
import { DEFAULT_RETRY_MS, OPERATION_WAIT_MS } from "../limits.js";
import { checked } from "../messages/checks.js";
import { errorFromStatus } from "../messages/status.js";
import type { Values } from "../messages/to-message.js";
import { toRecord, type RecordOf } from "../messages/to-record.js";
import type { CallOptions } from "../options.js";
import type { Platform } from "../platform.js";
import type { ClientOptions } from "../client-options.js";
import { Scope, type Signal } from "./aborting.js";
import { Call, type Method } from "./call.js";
import { KeyCredential, LoginCredential, type ManagementCredential } from "./credentials.js";
import { parseEndpoint, type Endpoint } from "./endpoint.js";
import { Transport } from "./transport.js";

/** Checks the options of a call that has none of its own, and returns their signal. */
export function signalOf(options: CallOptions = {}): Signal {
  return checked(options, {}).signal;
}

export function metadataOf(operation: Operation) {
  return fromBinary(OperationMetadataSchema, operation.metadata?.value ?? new Uint8Array());
}

/** Makes management-plane calls, and keeps a transport for each data-plane address. */
export class Connection {
  readonly platform: Platform;
  readonly management: Transport;
  readonly credential: ManagementCredential;
  readonly retryTimeoutMs: number;
  readonly #dataPlanes = new Map<string, Transport>();
  readonly #open = new Scope();

  constructor(platform: Platform, options: ClientOptions) {
    this.platform = platform;
    this.retryTimeoutMs = options.retryTimeoutMs ?? DEFAULT_RETRY_MS;
    this.management = this.#transport(platform.endpoint);
    this.credential =
      options.accessToken === undefined
        ? new KeyCredential(this.management, platform.apiKey, platform.keyAdvice)
        : new LoginCredential(options.accessToken);
  }

  /** Returns the transport for a session's URL, unless the settings override it. */
  dataPlane(sessionUrl: string): Transport {
    this.#open.signal.throwIfAborted();
    const { dataEndpoint } = this.platform;
    let transport = this.#dataPlanes.get(dataEndpoint?.url ?? originOf(sessionUrl));
    if (!transport) {
      transport = this.#transport(dataEndpoint ?? parseEndpoint(sessionUrl, "the session's url"));
      // A server gave this address, so silence there is a restart and not a typo.
      transport.wasReached = !dataEndpoint;
      this.#dataPlanes.set(transport.url, transport);
    }
    return transport;
  }

  send<O extends DescMessage>(call: Call<O>, signal: Signal, attemptMs?: number) {
    return this.management.call(call, this.credential, signal, attemptMs);
  }

  async call<I extends DescMessage, O extends DescMessage>(
    method: Method<I, O>,
    values: NoInfer<Values<I>>,
    signal: Signal,
  ): Promise<MessageShape<O>> {
    return this.send(Call.to(method, values), signal);
  }

  /** Makes a call, and returns its reply as a record. */
  async fetch<I extends DescMessage, O extends DescMessage>(
    method: Method<I, O>,
    values: NoInfer<Values<I>>,
    signal: Signal,
  ): Promise<RecordOf<MessageShape<O>>> {
    return toRecord(method.output, await this.call(method, values, signal));
  }

  follow<O extends DescMessage>(resume: () => Call<O>, signal: Signal) {
    return this.management.follow(resume, this.credential, signal);
  }

  /** Starts an operation, and waits for its result. */
  async operate<I extends DescMessage, R extends DescMessage>(
    method: Method<I, typeof OperationSchema>,
    values: NoInfer<Values<I>>,
    result: R,
    signal: Signal,
  ): Promise<MessageShape<R>> {
    const operation = await this.send(Call.to(method, values).waitFor(OPERATION_WAIT_MS), signal);
    return this.resultOf(operation, result, signal);
  }

  /** Long-polls an operation until it ends, and returns its result or throws its error. */
  async resultOf<R extends DescMessage>(operation: Operation, result: R, signal: Signal) {
    // The server ends every operation by its deadline, so this loop ends too.
    while (!operation.done) {
      const values = { name: operation.name, timeoutMs: OPERATION_WAIT_MS };
      const call = Call.to(OperationService.method.waitOperation, values);
      operation = await this.send(call, signal, OPERATION_WAIT_MS * 1.5);
    }
    if (operation.result.case === "error") throw errorFromStatus(operation.result.value);
    return fromBinary(result, operation.result.value?.value ?? new Uint8Array());
  }

  close(): void {
    this.#open.close(new ConfigurationError("the client is closed", { reason: "CLIENT_CLOSED" }));
    for (const { channel } of [this.management, ...this.#dataPlanes.values()]) channel.close();
  }

  #transport(endpoint: Endpoint): Transport {
    const channel = this.platform.channel(endpoint);
    return new Transport(endpoint.url, channel, this.retryTimeoutMs, this.#open.signal);
  }
}

function originOf(sessionUrl: string): string {
  if (sessionUrl) return parseEndpoint(sessionUrl, "the session's url").url;
  throw new ConfigurationError(
    "the server knows no address of its data plane that this machine can reach; its operator" +
      " must open SANDMESH_DATA_LISTEN, or behind a proxy set SANDMESH_PUBLIC_DATA_URL. If you" +
      " have a tunnel to it, set SANDMESH_DATA_URL or pass dataUrl",
  );
}
