/** Commands, terminals, shells, updates and policies, as in the Python SDK's tests. */

import assert from "node:assert/strict";
import { randomBytes } from "node:crypto";
import { PassThrough } from "node:stream";
import { test } from "node:test";
import { inspect } from "node:util";
import { Client, ConflictError, InvalidArgumentError, SandmeshError } from "sandmesh";
import { all, box, client, readUntil, setting, sha256, text, unique } from "./stack.js";

test("a string runs in bash with its options", async () => {
  const script = '[[ -n $BASH ]] && echo $GREETING $X $PWD $UID; printf "\\0\\377" >&2; exit 7';
  const result = await box.run(script, { cwd: "/tmp", env: { X: "a'b" }, user: "root" });
  assert.deepEqual(
    [result.outcome, result.exitCode, result.text, result.stderr, result.truncated],
    ["exited", 7, "hello a'b /tmp 0\n", Uint8Array.of(0, 255), false],
  );
});

test("input arrives whole and ends", async () => {
  const stdin = randomBytes(700_000);
  assert.equal((await box.run(["sha256sum"], { stdin })).text.slice(0, 64), sha256(stdin));
  assert.equal((await box.run(["cat"])).text, "");
  assert.deepEqual([...(await box.run(["head", "-c1"], { stdin })).stdout], [stdin[0]]);
});

test("a pipe is passed on as it comes, and a quiet one does not hold up the result", async () => {
  const stdin = new PassThrough();
  stdin.write("one\n");
  assert.equal((await box.run(["head", "-n1"], { stdin })).text, "one\n");
});

test("input that fails to be read ends the command, and is the error", async () => {
  const failure = new Error("cannot read");
  function* stdin() {
    yield "some";
    throw failure;
  }
  await assert.rejects(box.run(["cat"], { stdin: stdin() }), failure);
});

test("writes that are not awaited arrive in order", async () => {
  const process = await box.start(["cat"]);
  await Promise.all([...[..."abcdefghij"].map((key) => process.write(key)), process.closeStdin()]);
  assert.equal((await process.wait()).text, "abcdefghij");
});

test("a timeout is an outcome", async () => {
  const result = await box.run(["sleep", "300"], { timeoutMs: 200 });
  assert.deepEqual([result.outcome, result.exitCode], ["timed_out", undefined]);
});

test("a command that cannot start is an error that names the cause", async () => {
  const name = "ProcessStartError";
  await assert.rejects(box.run(["no-such-program"]), { name, message: /no-such-program/ });
  await assert.rejects(box.run("true", { cwd: "/no/such" }), { name, message: /no\/such/ });
});

test("a terminal takes input and a new size", async () => {
  const pty = { rows: 30, columns: 100 };
  const process = await box.start("stty size; read; stty size; exec sleep 300", { pty });
  await readUntil(process.output(), "30 100");
  await process.resize(40, 120);
  await process.write("\n");
  await readUntil(process.output(), "40 120");
  await process.signal(15);
  const result = await process.wait();
  assert.deepEqual([result.outcome, result.signal], ["signaled", 15]);
  await assert.rejects(process.write("late"), { name: "StateError", reason: "INPUT_CLOSED" });
});

test("another handle finds a command, and reads from an offset", async () => {
  const started = await box.start("printf abcdef; exec sleep 300", { tag: "mine" });
  await readUntil(started.output(), "abcdef");
  await assert.rejects(started.wait({ timeoutMs: 50 }), { name: "DeadlineExceededError" });
  const { items } = await box.processesPage({ newestFirst: true, pageSize: 1 });
  assert.deepEqual([items[0]?.id, items[0]?.info.tag], [started.id, "mine"]);
  const found = await box.process(started.id);
  const chunks = await all(found.output({ offset: 2, follow: false }));
  assert.equal(chunks.map(({ data }) => text(data)).join(""), "cdef");
  await found.kill();
  assert.equal((await started.wait()).signal, 9);
  assert.equal((await found.refresh()).outcome?.kind, "signaled");
});

test("run keeps only the end of too much output", async () => {
  const result = await box.run("seq 100000", { maxOutputBytes: 13 });
  assert.deepEqual([result.text, result.truncated], ["99999\n100000\n", true]);
});

test("a shell keeps its state, also through a timeout", async () => {
  const shell = box.shell(unique(), { cwd: "/etc" });
  await shell.run("A=1; cd ../tmp");
  assert.equal((await shell.run("sleep 300", { timeoutMs: 200 })).outcome, "timed_out");
  assert.equal((await (await shell.start("echo $PWD $A")).wait()).text, "/tmp 1\n");
  assert.ok((await box.shells()).some(({ name }) => name === shell.name));
  await shell.delete();
  assert.ok(!(await box.shells()).some(({ name }) => name === shell.name));
});

test("an update changes only what it names", async () => {
  const before = await box.update({ labels: { a: "1" }, ttlMs: 3.6e6, idleTimeoutMs: 1.2e6 });
  assert.ok(Math.abs(Number(before.lifecycle.expireTime) - Date.now() - 3.6e6) < 60_000);
  const { labels, lifecycle } = await box.update({ ttlMs: null, etag: before.etag });
  assert.deepEqual(
    [labels, lifecycle.idleTimeoutMs, lifecycle.expireTime],
    [{ a: "1" }, 1.2e6, undefined],
  );
  await assert.rejects(box.update({ labels: {}, etag: before.etag }), ConflictError);
  assert.ok((await box.update({ runTimeoutMs: 600_000 })).lifecycle.runEndTime);
  assert.equal((await box.update({ runTimeoutMs: null })).lifecycle.runEndTime, undefined);
});

test("rules change singly or all at once, and a denial is logged", async () => {
  await box.setPolicy({
    allow: ["a.example"],
    rules: [{ host: "b.example", mode: "passthrough" }],
  });
  await box.allow("db.example:5432");
  await box.revoke("a.example");
  await assert.rejects(box.setPolicy({ allow: ["ok.example", "not a rule"] }), {
    name: "InvalidArgumentError",
    field: /allow\[1\]$/,
  });
  await box.setPolicy({ policy: (await box.refresh()).networkPolicy });
  const promised = box.info.networkPolicy.effectiveRules.map((r) => `${r.host} ${r.guarantee}`);
  assert.deepEqual(promised.sort(), ["b.example tls_name", "db.example address_and_port"]);
  await box.setPolicy({});
  assert.deepEqual(box.info.networkPolicy.effectiveRules, []);
  const { denials } = await box.run(["getent", "ahostsv4", "denied.example"]);
  assert.equal(denials[0]?.host, "denied.example");
  const { entries } = await box.egressLog({ deniedOnly: true });
  assert.ok(entries.some(({ suggestedRule }) => suggestedRule === "denied.example"));
});

test("a refused create names the field", async () => {
  const labels = { job: unique() };
  await assert.rejects(client.create({ vcpus: 0, labels }), { field: /vcpus$/ });
  assert.deepEqual(await client.list({ labels }), []);
});

test("a key cannot manage keys", async () => {
  await assert.rejects(client.keys.list(), { reason: "WRONG_TOKEN_KIND" });
});

test("the project lists its events and operations", async () => {
  await using events = client.events({ sandboxId: box.id, afterSequence: 0 });
  const states = [(await events.next()).value?.state, (await events.next()).value?.state];
  assert.deepEqual(states, ["pending", "running"]);
  const [first] = await client.operations.list({ sandboxId: box.id });
  assert.deepEqual([first?.verb, first?.done, first?.failure], ["create", true, undefined]);
});

test("an option that is misspelt or of the wrong type is refused by name", async () => {
  const create = (options: unknown) => client.create(options as never);
  const run = (options: unknown) => box.run("true", options as never);
  const cases: [() => Promise<unknown>, string, RegExp][] = [
    [() => run({ timeout: 5 }), "timeout", /did you mean timeoutMs/],
    [() => run({ timeoutMs: "5" }), "timeoutMs", /expected a number/],
    [() => run({ timeoutMs: NaN }), "timeoutMs", /not NaN/],
    [() => run({ env: { A: undefined } }), "env.A", /expected a string/],
    [() => run({ stdin: 5 }), "stdin", /bytes or text/],
    [() => run({ stdin: "\ud800" }), "stdin", /Unicode/],
    [() => run(new AbortController().signal), "options", /plain object/],
    [() => create({ denny: ["a.example"] }), "denny", /it takes .*deny/],
    [() => create({ deny: "a.example" }), "deny", /an array/],
    [() => create({ deny: null }), "deny", /an array/],
    [() => create({ rules: [{ host: "a", path: "/v1" }] }), "rules[0].path", /pathPrefix/],
    [() => create({ rules: [{ host: "a", action: "block" }] }), "rules[0].action", /allow, deny/],
    [() => create({ ttlMs: 1, expireTime: new Date() }), "lifecycle.expireTime", /not both/],
    [() => client.purge({ labels: new Map() as never }), "labels", /not map/],
    [() => client.list({ labels: { job: undefined as never } }), "labels.job", /a string/],
  ];
  for (const [call, field, message] of cases) {
    await assert.rejects(call, { constructor: InvalidArgumentError, field, message });
  }
});

test("a key that a prototype has stays data", async () => {
  const env = Object.fromEntries([["__proto__", "data"]]) as Record<string, string>;
  assert.equal((await box.run(["printenv", "__proto__"], { env })).text, "data\n");
});

test("a result shows its text in a log and in JSON", async () => {
  const result = await box.run("echo out; echo err >&2");
  assert.match(inspect(result), /text: 'out\\n',\s+stderrText: 'err\\n'/);
  const sent = JSON.parse(JSON.stringify(result)) as Partial<typeof result>;
  assert.deepEqual([sent.text, sent.exitCode, sent.stdout], ["out\n", 0, undefined]);
});

test("a record keeps its credential in JSON, in a copy and in a log", async () => {
  const [session, preview] = await Promise.all([box.createSession(), box.preview(8000)]);
  await box.revokePreview(preview);
  const given = JSON.parse(JSON.stringify(session)) as typeof session;
  assert.equal(await client.attach(given).files.exists("/"), true);
  assert.match({ ...preview }.url, /ticket=/);
  assert.ok(inspect(preview).includes(preview.url));
  assert.equal(structuredClone(await box.refresh()).env.GREETING, "hello");
});

test("no key, token or variable shows in the log of a handle or an error", async () => {
  const wrong = `${setting("API_KEY").slice(0, -4)}0000`;
  const errors = await Promise.all(
    [{ apiKey: wrong }, { accessToken: `${wrong}\nx` }].map((options) =>
      new Client(options).identity().catch((error: unknown) => error),
    ),
  );
  assert.ok(errors.every((error) => error instanceof SandmeshError));
  const shown = [client, box, await box.refresh(), await box.start("true"), errors];
  assert.doesNotMatch(inspect(shown, { depth: null, getters: true }), /smk_|eyJ|hello/);
  assert.doesNotMatch(JSON.stringify(shown), /smk_|eyJ/);
  assert.match(inspect(box.info.env), /hello/);
});
