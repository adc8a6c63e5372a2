/** Projects, users, API keys and the audit log. These need a login, never an API key. */

import { signalOf, type Connection } from "../calls/connection.js";
import { Lister } from "../calls/paging.js";
import { Stream } from "../calls/stream.js";
import { ApiKeyService } from "../gen/sandmesh/v1/api_keys_pb.js";
import { AuditService } from "../gen/sandmesh/v1/audit_pb.js";
import { ProjectService } from "../gen/sandmesh/v1/projects_pb.js";
import { TokenService } from "../gen/sandmesh/v1/tokens_pb.js";
import { UserService } from "../gen/sandmesh/v1/users_pb.js";
import { checked } from "../messages/checks.js";
import { maskPaths } from "../messages/fields.js";
import { pick } from "../messages/parts.js";
import type { CallOptions, EtagOptions, Page, PageOptions } from "../options.js";
import type { ApiKey, AuditEntry, Project, Role, Scope, User } from "../records/index.js";
import { Collection } from "./collection.js";

const projects = ProjectService.method;
const users = UserService.method;
const keys = ApiKeyService.method;

/** `client.projects`: manages projects, for operators. A project's name may stand for its id. */
export class Projects extends Collection<Project> {
  /** @internal */
  constructor(connection: Connection) {
    super(connection, Lister.of(connection, projects.listProjects, {}));
  }

  /** Creates a project and its first admin, who is named `admin` by default. */
  async create(
    name: string,
    options: CallOptions & { adminPassword: string; adminUsername?: string },
  ): Promise<Project> {
    const shape = { adminPassword: "string", adminUsername: "string" } as const;
    const { signal, ...admin } = checked(options, shape);
    return this.connection.fetch(projects.createProject, { name, ...admin }, signal);
  }

  async get(projectId: string, options?: CallOptions): Promise<Project> {
    return this.connection.fetch(projects.getProject, { projectId }, signalOf(options));
  }

  /** Revokes a project's logins and keys, and refuses new logins. Its sandboxes are kept. */
  async disable(projectId: string, options?: CallOptions): Promise<Project> {
    return this.connection.fetch(projects.disableProject, { projectId }, signalOf(options));
  }

  /** Lets a disabled project's users log in again. */
  async enable(projectId: string, options?: CallOptions): Promise<Project> {
    return this.connection.fetch(projects.enableProject, { projectId }, signalOf(options));
  }
}

export interface UserOptions extends CallOptions {
  password?: string;
  /** `"member"` by default. */
  role?: Role;
  /** An admin who also manages the deployment. Only an operator can make one. */
  operator?: boolean;
}
const USER = { password: "string", role: "string", operator: "boolean" } as const;

/** `client.users`: manages the project's users, for admins. A username may stand for an id. */
export class Users extends Collection<User> {
  /** @internal */
  constructor(connection: Connection) {
    super(connection, Lister.of(connection, users.listUsers, {}));
  }

  /** Creates a user. With `oidc`, they log in through the provider, and have no password. */
  async create(username: string, options: UserOptions & { oidc?: boolean }): Promise<User> {
    const { signal, ...rest } = checked(options, { ...USER, oidc: "boolean" });
    return this.connection.fetch(users.createUser, { user: { username, ...rest } }, signal);
  }

  async get(userId: string, options?: CallOptions): Promise<User> {
    return this.connection.fetch(users.getUser, { userId }, signalOf(options));
  }

  /** Changes the fields that are given, and revokes the user's logins. */
  async update(userId: string, options: UserOptions & EtagOptions): Promise<User> {
    const { etag, signal, ...user } = checked(options, { ...USER, etag: "string" });
    const paths = maskPaths(user);
    if (!paths.length) return this.get(userId, { signal });
    const values = { userId, user, updateMask: { paths }, etag };
    return this.connection.fetch(users.updateUser, values, signal);
  }

  /** Changes the caller's own password. Any user may. */
  async changePassword(
    currentPassword: string,
    newPassword: string,
    options?: CallOptions,
  ): Promise<void> {
    const values = { currentPassword, newPassword };
    await this.connection.call(users.changePassword, values, signalOf(options));
  }

  /** Deletes a user, and revokes their logins. */
  async delete(userId: string, options?: CallOptions): Promise<void> {
    await this.connection.call(users.deleteUser, { userId }, signalOf(options));
  }
}

export interface KeyOptions extends CallOptions {
  /** What the key may do. */
  scopes: readonly Scope[];
  /** The key sees only sandboxes that have all of these. */
  sandboxLabels?: Readonly<Record<string, string>>;
  /** It expires after this long, or at `expireTime`. By default, never. */
  ttlMs?: number;
  expireTime?: Date;
}

export interface KeyFilter extends CallOptions {
  /** Adds those that were revoked in the last 30 days. */
  showRevoked?: boolean;
}

/** `client.keys`: manages the project's API keys, for admins. */
export class Keys extends Collection<ApiKey, KeyFilter> {
  /** @internal */
  constructor(connection: Connection) {
    const filter = ({ showRevoked }: KeyFilter) => ({ showRevoked });
    super(connection, Lister.of(connection, keys.listApiKeys, { showRevoked: "boolean" }, filter));
  }

  /** Creates an API key. Only this call returns the key's `secret`. */
  async create(displayName: string, options: KeyOptions): Promise<ApiKey> {
    const { signal, ...rest } = checked(options, {
      scopes: "list",
      sandboxLabels: "object",
      ttlMs: "amount",
      expireTime: "date",
    });
    return this.connection.fetch(keys.createApiKey, { apiKey: { displayName, ...rest } }, signal);
  }

  async get(apiKeyId: string, options?: CallOptions): Promise<ApiKey> {
    return this.connection.fetch(keys.getApiKey, { apiKeyId }, signalOf(options));
  }

  /** Revokes an API key, which also ends its tokens and open streams. */
  async revoke(apiKeyId: string, options?: CallOptions): Promise<ApiKey> {
    return this.connection.fetch(keys.revokeApiKey, { apiKeyId }, signalOf(options));
  }

  /**
   * Switches to a new key for signing tokens, and returns its id. For operators.
   *
   * `revokePrevious` also ends every earlier token, for when the old key has leaked.
   */
  async rotateSigningKey(
    options: CallOptions & { revokePrevious?: boolean } = {},
  ): Promise<string> {
    const { signal, ...values } = checked(options, { revokePrevious: "boolean" });
    const reply = await this.connection.call(TokenService.method.rotateSigningKey, values, signal);
    return reply.keys[0]?.kid ?? "";
  }
}

export interface AuditFilter extends CallOptions {
  /** At or after this time. */
  startTime?: Date;
  /** Before this time. */
  endTime?: Date;
  /** An id, never an alias. */
  sandboxId?: string;
  /** The id of a user or an API key. */
  subject?: string;
  /** For operators. */
  allProjects?: boolean;
  /** Leaves out calls that only read. */
  hideReads?: boolean;
  /** By default, the oldest is first. */
  newestFirst?: boolean;
}
const AUDIT = {
  startTime: "date",
  endTime: "date",
  sandboxId: "string",
  subject: "string",
  allProjects: "boolean",
  hideReads: "boolean",
  newestFirst: "boolean",
} as const;

/** `client.audit`: reads the audit log, for admins. */
export class Audit {
  readonly #lister: Lister<AuditEntry, AuditFilter>;

  /** @internal */
  constructor(connection: Connection) {
    const filter = (options: AuditFilter) => pick(options, AUDIT) ?? {};
    this.#lister = Lister.of(connection, AuditService.method.listAuditEntries, AUDIT, filter);
  }

  /** Yields entries, and fetches them as they are needed. */
  entries(options: AuditFilter = {}): Stream<AuditEntry> {
    const { signal } = checked(options, AUDIT);
    return new Stream(signal, (open) => this.#lister.each({ ...options, signal: open }));
  }

  /** Returns one page of `entries`. */
  page(options?: AuditFilter & PageOptions): Promise<Page<AuditEntry>> {
    return this.#lister.page(options);
  }
}
