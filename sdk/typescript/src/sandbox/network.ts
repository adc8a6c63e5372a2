/** The part of a sandbox's handle that reaches its ports and sets its network policy. */

import { signalOf } from "../calls/connection.js";
import { Lister, PAGE, pages, toPage } from "../calls/paging.js";
import { OwnSession } from "../calls/session.js";
import { PreviewService } from "../gen/sandmesh/v1/ports_pb.js";
import { SandboxService } from "../gen/sandmesh/v1/sandboxes_pb.js";
import { checked, checkPort, checkValue } from "../messages/checks.js";
import { attachments, networkPolicy, POLICY } from "../messages/parts.js";
import type { CallOptions, EtagOptions, Page, PageOptions, PolicyOptions } from "../options.js";
import { machineOf } from "../platform.js";
import type { EgressLog, EgressLogEntry, Preview, SecretAttachment } from "../records/index.js";
import { SandboxBase } from "./base.js";
import type { EgressFilter } from "./options.js";
import type { Forward, ForwardOptions, PortConnection, PreviewOptions } from "./ports.js";

const { method } = SandboxService;
const EGRESS = { deniedOnly: "boolean", afterSequence: "integer" } as const;

/** The methods of a sandbox for connections into it, and out of it. */
export class NetworkedSandbox extends SandboxBase {
  readonly #portSessions = new Map<number, OwnSession>();

  /** Creates a URL at which a browser can open the HTTP server on `port`. */
  async preview(port: number, options: PreviewOptions = {}): Promise<Preview> {
    const shape = { public: "boolean", path: "string", ttlMs: "amount" } as const;
    const { signal, ...rest } = checked(options, shape);
    const values = { sandboxId: this.id, port, ...rest };
    return this.connection.fetch(PreviewService.method.createPreview, values, signal);
  }

  /** Returns the previews that have not ended, oldest first. */
  previews(options?: CallOptions): Promise<Preview[]> {
    return this.#previews().all(options);
  }

  /** Returns one page of `previews`. */
  previewsPage(options?: PageOptions): Promise<Page<Preview>> {
    return this.#previews().page(options);
  }

  /** Ends a preview, given it or its `sessionId`, and closes its connections. */
  async revokePreview(preview: Preview | string, options?: CallOptions): Promise<void> {
    checkValue("preview", preview, ["string", "object"]);
    await this.revokeSession(typeof preview === "string" ? preview : preview.sessionId, options);
  }

  /** In Node: opens a TCP connection to a server in the sandbox, whatever its network policy. */
  async connect(port: number, options?: CallOptions): Promise<PortConnection> {
    const machine = machineOf(this.connection.platform, "connect", "use preview");
    return machine.connect(this.#portSession(port), signalOf(options));
  }

  /** In Node: listens on a local port, and forwards its connections to `port`. */
  async forward(port: number, options: ForwardOptions = {}): Promise<Forward> {
    checked(options, { localPort: "integer", address: "string", onError: "function" });
    const machine = machineOf(this.connection.platform, "forward", "use preview");
    return machine.forward(this.#portSession(port), options);
  }

  /** Replaces the whole network policy, with rules or by name. With neither, it denies all. */
  async setPolicy(options: PolicyOptions & EtagOptions): Promise<void> {
    const { etag, signal } = checked(options, { ...POLICY, etag: "string" });
    const values = { networkPolicy: networkPolicy(options) ?? {}, etag };
    await this.change(method.setNetworkPolicy, values, signal);
  }

  /** Adds allow rules in short form, such as `db.example.com:5432`, to the network policy. */
  async allow(rules: string | readonly string[], options?: CallOptions): Promise<void> {
    await this.change(method.editNetworkPolicy, { allow: [rules].flat() }, signalOf(options));
  }

  /** Removes allow rules, and resolves once the connections that they allowed are closed. */
  async revoke(rules: string | readonly string[], options?: CallOptions): Promise<void> {
    await this.change(method.editNetworkPolicy, { revoke: [rules].flat() }, signalOf(options));
  }

  /** Replaces the secrets that the proxy adds to this sandbox's requests. */
  async setSecrets(
    secrets: readonly (string | SecretAttachment)[],
    options: EtagOptions = {},
  ): Promise<void> {
    checkValue("secrets", secrets, "list");
    const { etag, signal } = checked(options, { etag: "string" });
    await this.change(method.setSecrets, { secrets: attachments(secrets), etag }, signal);
  }

  /** Returns the network policy's decisions on this sandbox's traffic, oldest first. */
  async egressLog(options: EgressFilter = {}): Promise<EgressLog> {
    checked(options, EGRESS);
    const log: EgressLog = { entries: [], dropped: 0 };
    for await (const page of pages((at) => this.egressLogPage({ ...options, ...at }))) {
      log.entries.push(...page.items);
      log.dropped = page.dropped;
    }
    return log;
  }

  /** Returns one page of `egressLog`. */
  async egressLogPage(
    options: EgressFilter & PageOptions = {},
  ): Promise<Page<EgressLogEntry> & { dropped: number }> {
    const { signal, ...rest } = checked(options, { ...EGRESS, ...PAGE });
    const values = { sandboxId: this.id, ...rest };
    const reply = await this.connection.call(method.listEgressLog, values, signal);
    return { ...toPage(method.listEgressLog.output, reply), dropped: Number(reply.dropped) };
  }

  #previews() {
    const { listPreviews } = PreviewService.method;
    return Lister.of(this.connection, listPreviews, {}, () => ({ sandboxId: this.id }));
  }

  #portSession(port: number): OwnSession {
    checkPort("port", port, 1);
    const session =
      this.#portSessions.get(port) ?? new OwnSession(this.connection, this.id, { port });
    this.#portSessions.set(port, session);
    return session;
  }
}
