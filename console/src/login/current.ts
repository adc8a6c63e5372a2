/** The login that all of this browser's tabs share. */

import {
  type AccessToken,
  AuthenticationError,
  ConfigurationError,
  type Role,
  type Scope,
} from "sandmesh";

import { Store } from "../components/store";
import { pause } from "../server/attention";
import { connect } from "../server/outage";

export interface Account {
  /** A user's or an API key's. */
  id: string;
  /** These two are absent for an API key. */
  username?: string;
  role?: Role;
  operator: boolean;
  project: string;
  scopes: Scope[];
}

export interface Login {
  account: Account;
  /** Absent once it has expired or was revoked. */
  token?: string;
  expires: number;
}

const STORAGE_KEY = "sandmesh.login";
// The browser's clock may be ahead, so only the server says that a token has expired.
const RECHECK_MS = 60_000;
const NEVER = new AbortController().signal;

/** Reads what this console stored. Anything else under the key counts as nothing. */
export function readStored<T>(key: string): T | undefined {
  try {
    return (JSON.parse(localStorage.getItem(key) ?? "null") as T | null) ?? undefined;
  } catch {
    return undefined;
  }
}

export const login = new Store(readStored<Login>(STORAGE_KEY));
addEventListener("storage", ({ key }) => {
  if (key === STORAGE_KEY || key === null) login.set(readStored(STORAGE_KEY));
});

export function setLogin(next: Login | undefined): void {
  if (next) localStorage.setItem(STORAGE_KEY, JSON.stringify(next));
  else localStorage.removeItem(STORAGE_KEY);
  login.set(next);
}

/** Asks whose a token is. */
export async function identify({ accessToken, expireTime }: AccessToken): Promise<Login> {
  const { user, apiKeyId, project, scopes } = await connect(accessToken).identity();
  const { id = apiKeyId, username, role, operator = false } = user ?? {};
  const account = { id, username, role, operator, project: project.name, scopes };
  return { account, token: accessToken, expires: expireTime.getTime() };
}

/** Forgets the login. A user's is also revoked, while an API key goes on for its other holders. */
export async function logOut(): Promise<void> {
  const last = login.get();
  setLogin(undefined);
  if (last?.token && last.account.username) await connect(last.token).logout();
}

let checking: Promise<void> | undefined;

/** Ends the login if the server refuses its token. A refusal may have been of an earlier one. */
function check(): Promise<void> {
  const checked = login.get();
  if (!checked?.token) return Promise.resolve();
  return (checking ??= connect(checked.token)
    .identity()
    .then(
      () => undefined,
      (error: unknown) => {
        const isCurrent = readStored<Login>(STORAGE_KEY)?.token === checked.token;
        if (error instanceof AuthenticationError && isCurrent)
          setLogin({ ...checked, token: undefined });
      },
    )
    .finally(() => (checking = undefined)));
}

/** Returns an account's token. While it has none this waits, so its calls go on after a login. */
export async function tokenOf(accountId: string, wasRefused: boolean): Promise<string> {
  if (wasRefused) await check();
  for (;;) {
    const current = login.get();
    if (current?.account.id !== accountId) {
      throw new ConfigurationError("you have logged out", { reason: "CLIENT_CLOSED" });
    }
    if (current.token) return current.token;
    await pause(Infinity, NEVER, login);
  }
}

/** Notices the expiry also on a page that asks nothing. */
async function watchExpiry() {
  for (;;) {
    const watched = login.get();
    const left = watched?.token ? watched.expires - Date.now() : Infinity;
    // A timer stands still while the computer sleeps, so a long one would come late.
    await pause(left > 0 ? Math.min(left + 1000, RECHECK_MS) : RECHECK_MS, NEVER, login);
    if (watched?.token && watched.expires < Date.now()) await check();
  }
}
void watchExpiry();
