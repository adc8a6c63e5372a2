/** Parts of requests that several calls share, with the shapes of their options. */

import { merge } from "@bufbuild/protobuf";
import { NetworkPolicySchema, type NetworkPolicy } from "../gen/sandmesh/v1/network_pb.js";
import type { FirstUseOptions, LabelFilter, PolicyOptions, RegistryLogin } from "../options.js";
import type { Resources, SecretAttachment } from "../records/index.js";
import { checked, checkText, type Shape } from "./checks.js";
import { toMessage } from "./to-message.js";

export const POLICY: Shape<PolicyOptions> = {
  policy: ["string", "object"],
  allow: "list",
  deny: "list",
  rules: "list",
  allowPublic: "boolean",
};
export const SIZE: Shape<Resources> = {
  vcpus: "integer",
  memoryMib: "integer",
  diskMib: "integer",
};
export const FIRST_USE: Shape<FirstUseOptions> = {
  image: "string",
  login: "object",
  refresh: "boolean",
  onLog: "function",
};

/** Returns the options that `shape` names, or `undefined` if none of them is given. */
export function pick<T extends object, K extends keyof T>(
  options: T,
  shape: Record<K, unknown>,
): Pick<T, K> | undefined {
  const given = Object.entries(options).filter(
    ([name, value]) => Object.hasOwn(shape, name) && value !== undefined,
  );
  return given.length ? (Object.fromEntries(given) as Pick<T, K>) : undefined;
}

/** Merges a call's policy options. With none, the choice is left to the project's default. */
export function networkPolicy(options: PolicyOptions): NetworkPolicy | undefined {
  const given = pick(options, POLICY);
  if (!given) return undefined;
  const { policy, ...rules } = given;
  const own = typeof policy === "object" ? policy : { name: policy };
  const message = toMessage(NetworkPolicySchema, { ...own, effectiveRules: undefined }, "policy.");
  merge(NetworkPolicySchema, message, toMessage(NetworkPolicySchema, rules));
  return message;
}

export function registryLogin(login: RegistryLogin): RegistryLogin {
  return checked(login, { username: "string", password: "string" });
}

export function imagePull({ login, refresh }: FirstUseOptions): object | undefined {
  return login || refresh ? { ...(login && registryLogin(login)), refresh } : undefined;
}

export function attachments(secrets: readonly (string | SecretAttachment)[] = []): object[] {
  return secrets.map((secret) => (typeof secret === "string" ? { secret } : secret));
}

/** Formats labels for a list: `key=value`, or `key` for any value. */
export function labelFilter(labels: LabelFilter = {}): string[] {
  return Object.entries(labels).map(([key, value]) =>
    value === null ? key : `${key}=${checkText(`labels.${key}`, value)}`,
  );
}
