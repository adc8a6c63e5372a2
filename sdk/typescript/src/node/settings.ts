/** Resolves a client's address, API key and trusted certificates. */

import { X509Certificate } from "node:crypto";
import { homedir } from "node:os";
import { join } from "node:path";
import { parse, TomlError } from "smol-toml";
import { DEFAULT_URL, parseEndpoint, type Endpoint } from "../calls/endpoint.js";
import type { ClientOptions } from "../client-options.js";
import { ConfigurationError } from "../errors.js";
import { readIfThere, readSaved } from "./text-files.js";

type Environment = Record<string, string | undefined>;

export interface Settings {
  endpoint: Endpoint;
  dataEndpoint: Endpoint | undefined;
  apiKey: string;
  /** Trusted for `https`, in place of the public roots. */
  roots: string | undefined;
}

const PROFILE_VERSION = "1";
const PROFILE_KEYS = ["url", "data_url", "api_key", "tls_name"];

/** Takes each setting from the options, else the environment, else the profile. */
export function resolveSettings(options: ClientOptions, environment: Environment): Settings {
  const variable = (name: string) => environment[name]?.trim() || undefined;
  const address = (text: string | undefined, source: string) =>
    text === undefined ? undefined : parseEndpoint(text, source);

  let endpoint = address(options.url, "url");
  let dataEndpoint = address(options.dataUrl, "dataUrl");
  if (!endpoint && (endpoint = address(variable("SANDMESH_URL"), "SANDMESH_URL"))) {
    dataEndpoint ??= address(variable("SANDMESH_DATA_URL"), "SANDMESH_DATA_URL");
  }
  // An empty key from the caller must not fall back to another, perhaps stronger, one.
  let apiKey =
    options.accessToken === undefined
      ? (options.apiKey?.trim() ?? variable("SANDMESH_API_KEY"))
      : "";
  let roots: string | undefined;

  const home = variable("SANDMESH_HOME");
  const folder = home ? expandHome(home) : join(homedir(), ".config", "sandmesh");
  const profile = loadProfile(folder, !endpoint || apiKey === undefined);
  // The profile's key and roots are for the profile's stack, and no other.
  if (profile && (!endpoint || isSameStack(endpoint, profile.endpoint))) {
    endpoint = profile.endpoint;
    apiKey ??= profile.apiKey;
    roots = profile.roots;
    const own = roots ? profile.dataEndpoint : undefined;
    if (!dataEndpoint || dataEndpoint.authority === own?.authority) dataEndpoint = own;
  }
  const caFile = options.caFile ?? variable("SANDMESH_CA_FILE");
  if (caFile !== undefined) {
    roots = readRoots(caFile, options.caFile === undefined ? "SANDMESH_CA_FILE" : "caFile");
  }
  endpoint ??= parseEndpoint(DEFAULT_URL, "url");
  return { endpoint, dataEndpoint, apiKey: apiKey ?? "", roots };
}

/** A shell or a login from before TLS was turned on still says `http`. */
function isSameStack(given: Endpoint, local: Endpoint): boolean {
  return given.authority === local.authority && (local.secure || !given.secure);
}

const expandHome = (path: string) => path.replace(/^~(?=$|[/\\])/, () => homedir());

/** Reads what `sandmesh up` wrote. If it is broken, that is an error only where it is `needed`. */
function loadProfile(folder: string, needed: boolean): Settings | undefined {
  const path = join(folder, "profile.toml");
  try {
    const text = readIfThere(path);
    if (text === undefined) return undefined;
    const value = parseProfile(text);
    const tlsName = value("tls_name", "") || undefined;
    const named = (key: string) => ({ ...parseEndpoint(value(key), key), tlsName });
    const endpoint = named("url");
    return {
      endpoint,
      dataEndpoint: value("data_url", "") ? named("data_url") : undefined,
      apiKey: value("api_key"),
      roots: (endpoint.secure && readIfThere(join(folder, "profile.crt"))) || undefined,
    };
  } catch (error) {
    if (!needed) return undefined;
    throw new ConfigurationError(`cannot use the profile ${path}: ${(error as Error).message}`);
  }
}

/** Checks a profile's keys, and returns a function that reads one. */
function parseProfile(text: string): (key: string, fallback?: string) => string {
  const entries = Object.entries(parseToml(text));
  const table = new Map(
    entries.map(([key, item]) => [key.toLowerCase().replaceAll("-", "_"), item]),
  );
  const version = JSON.stringify(table.get("version") ?? PROFILE_VERSION).replaceAll('"', "");
  if (version !== PROFILE_VERSION) {
    throw new Error(`its version is ${version}, and this client reads ${PROFILE_VERSION}; upgrade`);
  }
  const unknown = [...table.keys()].find((key) => ![...PROFILE_KEYS, "version"].includes(key));
  if (unknown !== undefined) {
    throw new Error(`"${unknown}" is not one of its keys (${PROFILE_KEYS.join(", ")})`);
  }
  return (key, fallback) => {
    const value = table.get(key) ?? fallback;
    if (typeof value !== "string") throw new Error(`"${key}" is missing or is not a string`);
    return value.trim();
  };
}

function parseToml(text: string) {
  try {
    return parse(text);
  } catch (error) {
    if (!(error instanceof TomlError)) throw error;
    // A no-break space or a curly quote looks right in an editor, so the error names it.
    const odd = /[^\t -~]/u.exec(text.split("\n")[error.line - 1] ?? "")?.[0].codePointAt(0);
    const advice = odd ? `; replace the U+${odd.toString(16).toUpperCase().padStart(4, "0")}` : "";
    // Neither its message nor itself as the cause: they quote the lines, and so perhaps the key.
    throw new ConfigurationError(`line ${error.line} is not valid TOML${advice}`);
  }
}

function readRoots(path: string, source: string): string {
  let text;
  try {
    text = readSaved(expandHome(path)).replace(/^[ \t]+|[ \t]+$/gm, "");
  } catch (error) {
    throw new ConfigurationError(`${source}: cannot read ${path}: ${(error as Error).message}`);
  }
  try {
    // TLS would take any text, and then fail each connection without saying why.
    new X509Certificate(text);
  } catch {
    throw new ConfigurationError(`${source}: ${path} must hold certificates in PEM form`);
  }
  return text;
}
