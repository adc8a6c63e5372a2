/** Projects, quotas, users, credentials and the audit log. */

export type Scope = "read" | "write" | "exec" | "policy" | "templates";
export type Role = "viewer" | "member" | "admin";

/** An amount of each resource that a quota counts. */
export interface QuotaAmounts {
  sandboxes?: number;
  activeSandboxes?: number;
  vcpus?: number;
  memoryMib?: number;
  diskMib?: number;
  snapshots?: number;
  templates?: number;
  templateNames?: number;
  builds?: number;
  uploads?: number;
}

/** A project's limits, and how much of each it uses. */
export interface Quota {
  /** What is absent has no limit. */
  limits: QuotaAmounts;
  used: QuotaAmounts;
  etag: string;
}

/** A tenant, which owns sandboxes, templates, users and keys. */
export interface Project {
  id: string;
  name: string;
  disabled: boolean;
  createTime: Date;
}

/** A person who can log in to a project. */
export interface User {
  id: string;
  username: string;
  role: Role;
  operator: boolean;
  createTime: Date;
  etag: string;
  oidc: boolean;
}

/** The deployment's OIDC provider. A login uses PKCE, with its challenge also as the `nonce`. */
export interface OidcProvider {
  issuer: string;
  authorizationUrl: string;
  clientId: string;
  scopes: string[];
}

/** One call in the audit log: who made it, on what, and how it ended. */
export interface AuditEntry {
  id: string;
  time: Date;
  projectId: string;
  subject: string;
  credentialId: string;
  address: string;
  method: string;
  outcome: string;
  resources: Record<string, string>;
  requestId: string;
}

/** A credential for programs, limited by its scopes and sandbox labels. */
export interface ApiKey {
  id: string;
  displayName: string;
  scopes: Scope[];
  sandboxLabels: Record<string, string>;
  expireTime?: Date;
  /** The key itself, which only `keys.create` returns. */
  secret: string;
  creatorId: string;
  createTime: Date;
  revokeTime?: Date;
}

/** Who a client is: its project, its user or API key, and its scopes. */
export interface Identity {
  project: Project;
  user?: User;
  apiKeyId: string;
  scopes: Scope[];
  sandboxLabels: Record<string, string>;
}

/** A login's token, for `new Client({ accessToken })`. */
export interface AccessToken {
  accessToken: string;
  expireTime: Date;
  dataUrl: string;
}

/** The right to use one sandbox's commands, cells, shells and files, for `client.attach`. */
export interface SandboxSession {
  id: string;
  sandboxId: string;
  url: string;
  token: string;
  expireTime: Date;
}
