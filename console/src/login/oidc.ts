/** The authorization-code flow with PKCE. */

// Not `crypto.subtle`, which plain HTTP has only on localhost.
import { sha256 } from "@noble/hashes/sha2.js";
import type { AccessToken, OidcProvider } from "sandmesh";

import { connect } from "../server/outage";
import { readStored } from "./current";

export const CALLBACK_PATH = "/console/callback";
const REDIRECT_URI = location.origin + CALLBACK_PATH;
// In localStorage, since the answer may come to another tab.
const STORAGE_KEY = "sandmesh.oidc";
const ATTEMPT_MS = 15 * 60_000;

interface Attempt {
  state: string;
  verifier: string;
  project: string;
  returnTo: string;
  inNewTab: boolean;
  expires: number;
}

function base64Url(bytes: Uint8Array): string {
  return btoa(String.fromCharCode(...bytes))
    .replaceAll("+", "-")
    .replaceAll("/", "_")
    .replaceAll("=", "");
}

export function randomText(): string {
  return base64Url(crypto.getRandomValues(new Uint8Array(32)));
}

/** Sends the browser to the provider. A new tab leaves this one as it is, with all that was typed. */
export function beginOidc(provider: OidcProvider, project: string, inNewTab: boolean): void {
  const attempt: Attempt = {
    state: randomText(),
    verifier: randomText(),
    project,
    returnTo: location.pathname + location.search,
    inNewTab,
    expires: Date.now() + ATTEMPT_MS,
  };
  const challenge = base64Url(sha256(new TextEncoder().encode(attempt.verifier)));
  const url = new URL(provider.authorizationUrl);
  for (const [name, value] of Object.entries({
    response_type: "code",
    client_id: provider.clientId,
    redirect_uri: REDIRECT_URI,
    scope: provider.scopes.join(" "),
    state: attempt.state,
    code_challenge: challenge,
    code_challenge_method: "S256",
    nonce: challenge,
  })) {
    url.searchParams.set(name, value);
  }
  localStorage.setItem(STORAGE_KEY, JSON.stringify(attempt));
  if (inNewTab) open(url, "_blank", "noopener");
  else location.assign(url);
}

/** Takes the provider's answer out of the address, and exchanges its code. */
export async function finishOidc(): Promise<{ token: AccessToken; inNewTab: boolean }> {
  const answer = new URLSearchParams(location.search);
  const attempt = readStored<Attempt>(STORAGE_KEY);
  if (!attempt || attempt.state !== answer.get("state") || attempt.expires < Date.now()) {
    history.replaceState(null, "", "/console/");
    throw new Error("It did not begin in this browser, or took too long. Try again.");
  }
  localStorage.removeItem(STORAGE_KEY);
  history.replaceState(null, "", attempt.returnTo);
  const code = answer.get("code");
  if (!code) {
    throw new Error(`The provider said: ${answer.get("error_description") ?? answer.get("error")}`);
  }
  const { project, verifier: codeVerifier, inNewTab } = attempt;
  const token = await connect().loginWithOidc({
    project,
    code,
    codeVerifier,
    redirectUri: REDIRECT_URI,
  });
  return { token, inNewTab };
}
