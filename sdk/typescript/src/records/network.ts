/** Network policies, secrets, previews and the egress log. */

export type SecretFormat = "bearer" | "basic" | "raw";

/** A network rule in full form. Give `host` or `cidr`. */
export interface Rule {
  host?: string;
  cidr?: string;
  ports?: readonly number[];
  /** Allows `cidr` on every port. */
  everyPort?: boolean;
  methods?: readonly string[];
  pathPrefix?: string;
  /** `"allow"` by default. */
  action?: "allow" | "deny";
  mode?: "http" | "passthrough" | "direct";
  protocol?: "tcp" | "udp";
  /** Set by the server. */
  guarantee?: "every_request" | "tls_name" | "address_and_port";
  /** Set by the server: the rule as the egress log names it. */
  text?: string;
}

/** What a sandbox may reach: its own rules, or the `name` of a policy that it follows. */
export interface NetworkPolicy {
  name: string;
  allow: readonly string[];
  deny: readonly string[];
  rules: readonly Rule[];
  allowPublic: boolean;
  /** Set by the server: every rule in full form, with its guarantee. */
  effectiveRules: readonly Rule[];
}

/** A named network policy, which sandboxes can follow. */
export interface Policy {
  name: string;
  description: string;
  networkPolicy: NetworkPolicy;
  createTime: Date;
  updateTime: Date;
  etag: string;
}

/** A secret that belongs to one sandbox, and ends with it. Its fields are a `Secret`'s. */
export interface InlineSecret {
  /** Never returned. Sent back without one, and otherwise unchanged, it keeps its value. */
  value?: string;
  hosts: readonly string[];
  header?: string;
  format?: SecretFormat;
  username?: string;
}

/** Has the proxy add the secret named `secret` to a sandbox's requests. */
export interface SecretAttachment {
  secret: string;
  /** A variable that gets a placeholder, for clients that demand a key. */
  placeholderEnv?: string;
  /** These two narrow the requests, as in a `Rule`. */
  methods?: readonly string[];
  pathPrefix?: string;
  /** Makes the secret the sandbox's own, and not the project's of that name. */
  inline?: InlineSecret;
}

/** A credential that the proxy adds to requests, without its value. */
export interface Secret {
  name: string;
  hosts: string[];
  header: string;
  format: SecretFormat;
  username: string;
  version: number;
  createTime: Date;
  updateTime: Date;
}

/** A URL at which a browser can open a sandbox's port. */
export interface Preview {
  sessionId: string;
  sandboxId: string;
  port: number;
  /** What to open. A private preview's has its ticket only when it is made. */
  url: string;
  origin: string;
  public: boolean;
  expireTime: Date;
}

/** A decision of the network policy. It stands for `count` identical ones. */
export interface EgressLogEntry {
  sequence: number;
  time: Date;
  kind: "dns" | "http" | "tls" | "tcp" | "udp" | "other";
  allowed: boolean;
  host: string;
  port: number;
  method: string;
  path: string;
  rule: string;
  reason: string;
  count: number;
  /** For a denial: a sentence that says what was denied, and why. */
  explanation: string;
  /** For a denial: the rule that would allow it, if one would. The guest chose its name. */
  suggestedRule: string;
}

/** The network policy's decisions, oldest first. */
export interface EgressLog {
  entries: EgressLogEntry[];
  /** How many entries the log's bound has dropped. */
  dropped: number;
}
