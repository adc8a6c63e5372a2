/** Exchanging, renewing and replacing tokens, on both planes. */

import assert from "node:assert/strict";
import { test } from "node:test";
import { Client, type SandboxSession } from "sandmesh";
import { FaultyProxy, refuse } from "./faulty-proxy.js";
import { adminToken, all, box as direct, text, unique, waitUntil } from "./stack.js";

const MINUTE = 60_000;

test("concurrent callers share one exchange and one session", async (t) => {
  const { proxy, box } = await FaultyProxy.start(t);
  await Promise.all([box.run(["true"]), box.run(["true"]), box.refresh(), box.refresh()]);
  const setUp = proxy.take().filter((method) => /Exchange|Session/.test(method));
  assert.deepEqual(setUp, ["ExchangeApiKey", "CreateSession"]);
});

test("tokens are replaced before they expire, and early where that may fail", async (t) => {
  const { proxy, box } = await FaultyProxy.start(t);
  await box.run(["true"]);
  proxy.take();
  const now = Date.now;
  let ahead = 40 * MINUTE;
  t.mock.method(Date, "now", () => now() + ahead);
  proxy.inject("RenewSession", refuse(13, "INTERNAL"));
  assert.equal((await box.run(["true"])).exitCode, 0);
  await waitUntil("the early renewal", () => proxy.calls.length === 2 && !proxy.open);
  assert.deepEqual(proxy.take().sort(), ["RenewSession", "RunProcess"]);
  ahead = 61 * MINUTE;
  await box.run(["true"]);
  assert.deepEqual(proxy.take(), ["ExchangeApiKey", "RenewSession", "RunProcess"]);
});

test("a token that is refused is replaced once, and a forgotten session is opened again", async (t) => {
  const { proxy, box } = await FaultyProxy.start(t);
  await box.run(["true"]);
  proxy.take();
  const expired = refuse(16, "TOKEN_EXPIRED");
  proxy.inject("RunProcess", expired);
  proxy.inject("RenewSession", expired, refuse(5, "NOT_FOUND"));
  assert.equal((await box.run(["true"])).exitCode, 0);
  const calls = "RunProcess RenewSession ExchangeApiKey RenewSession CreateSession RunProcess";
  assert.equal(proxy.take().join(" "), calls);
  proxy.inject("GetSandbox", expired, expired, expired);
  await assert.rejects(box.refresh(), { name: "AuthenticationError", reason: "TOKEN_EXPIRED" });
  assert.deepEqual(proxy.take(), ["GetSandbox", "ExchangeApiKey", "GetSandbox"]);
});

test("a wrong key is tried once", async (t) => {
  const { proxy, client } = await FaultyProxy.start(t, { apiKey: "smk_wrong" });
  await assert.rejects(client.list(), { name: "AuthenticationError" });
  assert.deepEqual(proxy.take(), ["ExchangeApiKey"]);
});

test("a revoked session ends its read, but not a new command", async (t) => {
  const { proxy, box } = await FaultyProxy.start(t, { accessToken: await adminToken() });
  const process = await box.start("echo a; exec sleep 300");
  const output = process.output();
  await output.next();
  const [sessionId] = /ses_\w{26}/.exec(text(Buffer.concat(proxy.calls.at(-1)?.body ?? []))) ?? [];
  await box.revokeSession(sessionId ?? "");
  await assert.rejects(all(output), { reason: "TOKEN_REVOKED" });
  assert.equal((await box.run(["echo", "new"])).text, "new\n");
  await process.kill();
});

test("a new login takes over the handles and streams of one that has ended", async () => {
  let token = await adminToken();
  const refusals: string[] = [];
  await using client = new Client({
    async accessToken(refused) {
      if (refused && refusals.push(refused.reason) === 1) token = await adminToken();
      return token;
    },
  });
  const process = await client.sandbox(direct.id).start("echo a; read; echo b");
  const output = process.output();
  await output.next();
  const rest = all(output);
  await client.logout();
  await waitUntil("the stream to be refused", () => refusals.length);
  await (await direct.process(process.id)).write("\n");
  assert.deepEqual(
    (await rest).map(({ data }) => text(data)),
    ["b\n"],
  );
  assert.deepEqual(refusals, ["TOKEN_REVOKED"]);
});

test("a session alone is enough, and its source is asked again when it is refused", async () => {
  const given: SandboxSession[] = [];
  await using keyless = new Client({ apiKey: "" });
  const box = keyless.attach(async () => {
    const session = await direct.createSession();
    return given.push(session) === 1 ? { ...session, token: "stale" } : session;
  });
  assert.equal((await box.run("echo $GREETING")).text, "hello\n");
  assert.equal(given.length, 2);
  await assert.rejects(keyless.list(), { name: "ConfigurationError", message: /no API key/ });
});

test("a handle on an alias looks it up for each command", async () => {
  await using client = new Client();
  const alias = unique();
  await direct.update({ alias });
  const box = client.sandbox(alias);
  assert.equal((await box.run(["true"])).exitCode, 0);
  await direct.update({ alias: null });
  await assert.rejects(box.run(["true"]), { name: "NotFoundError" });
});
