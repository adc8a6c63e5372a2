/** Explains the network policy's decisions, and checks the rules that would allow a denial. */

import type { EgressLogEntry } from "sandmesh";

import { sentence } from "../text/format";

const NO_RULE_HELPS = "No rule can allow this.";
const OPERATORS = "Only the operator can change that.";

/** By reason: what happened, and what to say when there is no rule to offer. */
const REASONS = new Map<string, [cause: string, otherwise?: string]>([
  ["allowed_by_rule", ["By a rule"]],
  ["allowed_public", ["Any public destination is allowed"]],
  ["no_rule", ["No rule allows it"]],
  ["port_not_allowed", ["No rule allows this port"]],
  ["method_not_allowed", ["No rule allows this method"]],
  ["path_not_allowed", ["No rule allows this path"]],
  ["denied_by_rule", ["A rule denies it", "A deny rule wins over any allow rule."]],
  ["denied_by_operator", ["The operator denies it", OPERATORS]],
  ["non_public_address", ["Its address is not public", OPERATORS]],
  ["ambiguous_path", ["Servers differ on what this path means"]],
  ["invalid_name", ["It is not a valid host name"]],
  ["host_mismatch", ["The request names another host than its connection"]],
  ["no_sni", ["The TLS connection names no host"]],
  ["wrong_protocol", ["This port does not carry that protocol"]],
  ["unresolved", ["The name has no address", "No rule would help."]],
  ["too_many_names", ["It has looked up too many names", "The limit lifts within an hour."]],
  ["rate_limited", ["It is over a limit on connections or requests", "No rule would help."]],
  ["handshake_failed", ["The client does not trust the proxy’s certificate"]],
]);

export function causeOf({ reason }: EgressLogEntry): string {
  return REASONS.get(reason)?.[0] ?? sentence(reason);
}

export function whyNoRule({ reason }: EgressLogEntry): string {
  return REASONS.get(reason)?.[1] ?? NO_RULE_HELPS;
}

export interface Offer {
  /** Exactly what is shown, and exactly what is sent. */
  rule: string;
  /** What it opens, in words. */
  meaning: string;
}

// One method, one name or address, one port and one path: no wildcard, range or list.
const NARROW_RULE =
  /^(?:(?<method>[A-Z-]+) )?(?<host>[a-z0-9_.-]+)(?::(?<port>\d+))?(?<path>\/[!-~]*)?(?: (?<option>http|passthrough|udp))?$/;
const ADDRESS = /^[\d.]+$/;

/**
 * Returns the server's rule for a denial, if it covers nothing but the denied destination.
 *
 * The guest chose the name and the path that went into that rule, so it is read back here and
 * compared with the entry.
 */
export function offerFor(entry: EgressLogEntry): Offer | undefined {
  const rule = entry.suggestedRule;
  const { method, host, port, path, option } = NARROW_RULE.exec(rule)?.groups ?? {};
  const isAddress = ADDRESS.test(entry.host);
  const fits =
    host === entry.host.toLowerCase().replace(/\.$/, "") &&
    (!port || Number(port) === entry.port) &&
    (!method || method === entry.method) &&
    // After an address, a slash would make a range.
    !(isAddress && (path || !port)) &&
    (option === "passthrough") === (entry.reason === "handshake_failed") &&
    (option === "udp") === (entry.kind === "udp");
  if (!fits) return undefined;

  const where = port ? `port ${port} of ${host}` : host;
  let meaning = `HTTP and HTTPS requests to ${where}, and to no name below it.`;
  if (option === "passthrough")
    meaning = `TLS to ${where} without decryption, so its requests are not checked.`;
  else if (method)
    meaning = `${method} requests to ${where}, for ${path ? `${path} and the paths below it` : "any path"}.`;
  else if (port && option !== "http" && (isAddress || option || !["80", "443"].includes(port))) {
    meaning = `Any ${option === "udp" ? "UDP" : "TCP"} traffic to ${where}, and to whatever shares that address and port.`;
  }
  return { rule, meaning };
}
