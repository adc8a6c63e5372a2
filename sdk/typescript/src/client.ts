/// <reference lib="esnext.disposable" preserve="true" />
/** The client, which is the SDK's entry point: it creates and finds sandboxes. */

import type { DescMessage } from "@bufbuild/protobuf";
import { until, type Signal } from "./calls/aborting.js";
import { Call } from "./calls/call.js";
import { Connection, signalOf } from "./calls/connection.js";
import { Lister, toPage } from "./calls/paging.js";
import { GivenSession } from "./calls/session.js";
import { Stream } from "./calls/stream.js";
import type { ClientOptions, SessionSource } from "./client-options.js";
import { EventSchema, EventService } from "./gen/sandmesh/v1/events_pb.js";
import { PurgeSandboxesResponseSchema, SandboxService } from "./gen/sandmesh/v1/sandboxes_pb.js";
import { TokenService } from "./gen/sandmesh/v1/tokens_pb.js";
import { checked, checkText, checkValue, invalid } from "./messages/checks.js";
import { labelFilter } from "./messages/parts.js";
import { toRecord } from "./messages/to-record.js";
import type { CallOptions } from "./options.js";
import type { Platform } from "./platform.js";
import type { AccessToken, Identity, OidcProvider, SandboxEvent } from "./records/index.js";
import { Audit, Keys, Projects, Users } from "./resources/accounts.js";
import { Operations, Policies, Secrets, Snapshots } from "./resources/catalog.js";
import { Collection } from "./resources/collection.js";
import { Quotas, Vmms, Workers } from "./resources/fleet.js";
import { Reports } from "./resources/reports.js";
import { Templates } from "./resources/templates.js";
import { AttachedSandbox } from "./sandbox/attached.js";
import type { CreateOptions, EventOptions, SandboxFilter } from "./sandbox/options.js";
import { Sandbox } from "./sandbox/sandbox.js";

const sandboxes = SandboxService.method;
const tokens = TokenService.method;

export interface LoginOptions extends CallOptions {
  /** A project's name; `default` by default. */
  project?: string;
}

/** What a client does on every platform. `list` and `page` give its project's sandboxes. */
export class BaseClient extends Collection<Sandbox, SandboxFilter> implements AsyncDisposable {
  readonly url: string = this.connection.management.url;
  readonly templates: Templates = new Templates(this.connection);
  readonly snapshots: Snapshots = new Snapshots(this.connection);
  readonly reports: Reports = new Reports(this.connection);
  readonly policies: Policies = new Policies(this.connection);
  readonly secrets: Secrets = new Secrets(this.connection);
  readonly workers: Workers = new Workers(this.connection);
  readonly vmms: Vmms = new Vmms(this.connection);
  readonly operations: Operations = new Operations(this.connection);
  readonly quota: Quotas = new Quotas(this.connection);
  readonly projects: Projects = new Projects(this.connection);
  readonly users: Users = new Users(this.connection);
  readonly keys: Keys = new Keys(this.connection);
  readonly audit: Audit = new Audit(this.connection);

  /** @internal */
  constructor(platform: (options: ClientOptions) => Platform, options: ClientOptions) {
    checked(options, {
      url: "string",
      apiKey: "string",
      accessToken: ["string", "function"],
      dataUrl: "string",
      retryTimeoutMs: "amount",
      caFile: "string",
      fetch: "function",
    });
    if ("signal" in options) throw invalid("signal", "give it to each call, or use close()");
    const connection = new Connection(platform(options), options);
    super(connection, sandboxLister(connection));
  }

  /** Ends its calls and closes its connections. Sandboxes and their commands keep running. */
  close(): void {
    this.connection.close();
  }

  [Symbol.asyncDispose](): Promise<void> {
    return Promise.resolve(this.close());
  }

  /**
   * Creates a sandbox, by default of the template `base`, and resolves once it is ready.
   *
   * `await using` deletes it. So does a call that fails or is aborted.
   */
  create(options?: CreateOptions): Promise<Sandbox>;
  create(template: string, options?: Omit<CreateOptions, "template">): Promise<Sandbox>;
  async create(first?: string | CreateOptions, second?: CreateOptions): Promise<Sandbox> {
    if (second === undefined && typeof first !== "string") {
      return Sandbox.create(this.connection, first === undefined ? {} : first);
    }
    if (second !== undefined) checkValue("options", second, "object");
    if (second?.template !== undefined) throw invalid("template", "it is given twice");
    return Sandbox.create(this.connection, { ...second, template: first as string });
  }

  /** Returns a sandbox, by id or alias. It wakes nothing, and `await using` does not delete it. */
  async get(sandboxId: string, options?: CallOptions): Promise<Sandbox> {
    const info = await this.connection.fetch(
      sandboxes.getSandbox,
      { sandboxId },
      signalOf(options),
    );
    return new Sandbox(this.connection, info);
  }

  /**
   * Returns a handle without calling the server, so it works without the `read` scope.
   *
   * It has no `info` before a change or a `refresh`.
   */
  sandbox(sandboxId: string): Sandbox {
    return new Sandbox(this.connection, checkText("sandboxId", sandboxId));
  }

  /** Uses a sandbox through a session from `box.createSession`. It needs no key and no login. */
  attach(session: SessionSource): AttachedSandbox {
    return new AttachedSandbox(new GivenSession(this.connection, session));
  }

  /** Deletes every sandbox that has all of `labels`, and returns their ids. */
  async purge(
    options: CallOptions & { labels: Readonly<Record<string, string>> },
  ): Promise<string[]> {
    const { labels, signal } = checked(options, { labels: "object" });
    const [method, result] = [sandboxes.purgeSandboxes, PurgeSandboxesResponseSchema];
    return (await this.connection.operate(method, { labels }, result, signal)).sandboxIds;
  }

  /** Yields sandboxes' changes of state as they happen, and never ends by itself. */
  events(options: EventOptions = {}): Stream<SandboxEvent> {
    const { sandboxId, labels, onAttach } = checked(options, {
      sandboxId: "string",
      labels: "object",
      afterSequence: "integer",
      onAttach: "function",
    });
    const [connection, label] = [this.connection, labelFilter(labels)];
    return new Stream(options.signal, async function* (signal) {
      let { afterSequence } = options;
      let isAttached = false;
      const resume = () => {
        isAttached = false;
        return Call.to(EventService.method.watchEvents, { sandboxId, label, afterSequence });
      };
      for await (const { item, sequence } of connection.follow(resume, signal)) {
        afterSequence = Number(sequence);
        if (!isAttached) await until(signal, onAttach?.());
        isAttached = true;
        if (item.case === "event") yield toRecord(EventSchema, item.value);
      }
    });
  }

  /** Logs a user in, for `new Client({ accessToken })`. This client keeps its own credential. */
  async login(
    username: string,
    password: string,
    options: LoginOptions = {},
  ): Promise<AccessToken> {
    const { project, signal } = checked(options, { project: "string" });
    return this.#anonymously(Call.to(tokens.login, { project, username, password }), signal);
  }

  /** Returns the OIDC provider to send a browser to, before `loginWithOidc`. */
  async oidcProvider(options?: CallOptions): Promise<OidcProvider> {
    return this.#anonymously(Call.to(tokens.getOidcProvider, {}), signalOf(options));
  }

  /** Logs a user in with the OIDC provider's `code`. The other two are those of its request. */
  async loginWithOidc(
    options: LoginOptions & { code: string; codeVerifier: string; redirectUri: string },
  ): Promise<AccessToken> {
    const { signal, ...values } = checked(options, {
      project: "string",
      code: "string",
      codeVerifier: "string",
      redirectUri: "string",
    });
    return this.#anonymously(Call.to(tokens.loginWithOidc, values), signal);
  }

  /** Uses up the ticket of a `consoleLink`, for a token with the authority of the link's maker. */
  async loginWithTicket(ticket: string, options?: CallOptions): Promise<AccessToken> {
    return this.#anonymously(Call.to(tokens.loginWithTicket, { ticket }), signalOf(options));
  }

  /**
   * Returns a link that logs a browser in to the console, once and within 10 minutes.
   *
   * The browser shares this client's login or API key, and its access ends with that.
   */
  async consoleLink(options?: CallOptions): Promise<string> {
    const values = { apiKey: this.connection.platform.apiKey };
    const reply = await this.connection.call(tokens.createLoginTicket, values, signalOf(options));
    return `${this.url}/console/#ticket=${reply.ticket}`;
  }

  /** Revokes this client's login. */
  async logout(options?: CallOptions): Promise<void> {
    await this.connection.call(tokens.logout, {}, signalOf(options));
  }

  /** Returns this client's project, its user or API key, and its scopes. */
  async identity(options?: CallOptions): Promise<Identity> {
    return this.connection.fetch(tokens.getIdentity, {}, signalOf(options));
  }

  async #anonymously<O extends DescMessage>(call: Call<O>, signal: Signal) {
    const reply = await this.connection.management.call(call, undefined, signal);
    return toRecord(call.method.output, reply);
  }
}

function sandboxLister(connection: Connection): Lister<Sandbox, SandboxFilter> {
  const shape = {
    labels: "object",
    annotations: "object",
    state: ["string", "list"],
    newestFirst: "boolean",
  } as const;
  return new Lister<Sandbox, SandboxFilter>(shape, async (options) => {
    const { labels, annotations = {}, state = [], signal, ...rest } = options;
    const annotation = Object.entries(annotations).map(
      ([key, value]) =>
        `${key.replace(/[%=]/g, encodeURIComponent)}=${checkText(`annotations.${key}`, value)}`,
    );
    const values = { label: labelFilter(labels), annotation, state: [state].flat(), ...rest };
    const reply = await connection.call(sandboxes.listSandboxes, values, signal);
    const page = toPage(sandboxes.listSandboxes.output, reply);
    return { ...page, items: page.items.map((info) => new Sandbox(connection, info)) };
  });
}
