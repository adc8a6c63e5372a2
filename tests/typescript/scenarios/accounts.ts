/** What admins and operators manage. */

import assert from "node:assert/strict";
import { test } from "node:test";
import { Client } from "sandmesh";
import { adminToken, all, box, client, unique } from "./stack.js";

const admin = new Client({ accessToken: await adminToken() });
const PASSWORD = "a long enough password";

test("a user is made, logs in as a viewer, and is changed and deleted", async () => {
  const { id, username, etag } = await admin.users.create(unique(), {
    password: PASSWORD,
    role: "viewer",
  });
  const viewer = new Client({ accessToken: (await client.login(username, PASSWORD)).accessToken });
  assert.deepEqual((await viewer.identity()).scopes, ["read"]);
  await assert.rejects(viewer.sandbox(box.id).run("true"), { name: "PermissionDeniedError" });
  await viewer.users.changePassword(PASSWORD, `${PASSWORD}!`);
  await assert.rejects(admin.users.update(id, { role: "admin", etag }), { name: "ConflictError" });
  assert.equal((await admin.users.update(id, { role: "member" })).role, "member");
  assert.ok((await admin.users.list()).some((user) => user.id === id));
  await admin.users.delete(id);
  await assert.rejects(admin.users.get(id), { name: "NotFoundError" });
});

test("a key is made, hands its authority to a ticket once, is audited and is revoked", async () => {
  const key = await admin.keys.create("job", { scopes: ["read"], ttlMs: 600_000 });
  assert.match(JSON.stringify(key), /smk_/);
  const ticket =
    (await new Client({ apiKey: key.secret }).consoleLink()).split("#ticket=")[1] ?? "";
  const { accessToken } = await client.loginWithTicket(ticket);
  assert.equal((await new Client({ accessToken }).identity()).apiKeyId, key.id);
  await assert.rejects(client.loginWithTicket(ticket), { name: "AuthenticationError" });
  const entries = await all(admin.audit.entries({ subject: key.id }));
  assert.match(entries[0]?.method ?? "", /ExchangeApiKey/);
  const newest = await admin.audit.page({ subject: key.id, newestFirst: true, pageSize: 1 });
  assert.deepEqual(newest.items, entries.slice(-1));
  assert.ok((await admin.keys.revoke(key.id)).revokeTime);
  assert.ok((await admin.keys.list({ showRevoked: true })).some(({ id }) => id === key.id));
});

test("a sandbox follows a named policy, and gets a secret's placeholder", async () => {
  const name = unique();
  const { etag } = await client.policies.create(name, { allow: ["a.example"] });
  await client.secrets.create(name, "value", { hosts: ["a.example"] });
  await box.setPolicy({ policy: name });
  await box.setPolicy({ policy: box.info.networkPolicy });
  const edited = { ...box.info.networkPolicy, deny: ["a.example"] };
  await assert.rejects(box.setPolicy({ policy: edited }), { message: /together with rules/ });
  await box.setSecrets([{ secret: name, placeholderEnv: "TOKEN" }]);
  assert.match((await box.run("echo $TOKEN")).text, /^(?!value)\S+\n$/);
  assert.equal((await client.secrets.rotate(name, "another")).version, 2);
  const updated = await client.policies.update(name, { description: "mine", etag });
  assert.deepEqual([updated.description, updated.networkPolicy.allow], ["mine", ["a.example"]]);
  await box.setSecrets([]);
  await box.setPolicy({});
  await Promise.all([client.policies.delete(name), client.secrets.delete(name)]);
  await assert.rejects(client.secrets.get(name), { name: "NotFoundError" });
});

test("an operator sees and changes workers and quotas", async () => {
  const [worker] = await client.workers.list();
  assert.ok(worker?.healthy);
  assert.equal((await admin.workers.cordon(worker.id)).cordoned, true);
  assert.equal((await admin.workers.uncordon(worker.id)).cordoned, false);
  assert.ok((await admin.workers.disk(worker.id)).freeBytes > 0);
  assert.ok((await admin.vmms.list()).some(({ isDefault }) => isDefault));
  const { id } = await admin.projects.get("default");
  assert.equal(
    (await admin.quota.update(id, { activeSandboxes: 999 })).limits.activeSandboxes,
    999,
  );
  await admin.quota.update(id, { activeSandboxes: null });
  assert.equal((await client.quota.get()).limits.activeSandboxes, undefined);
  assert.ok((await admin.reports.totalsByProject()).some(({ group }) => group === id));
});
