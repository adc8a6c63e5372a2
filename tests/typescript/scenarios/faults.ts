/** What the client does by itself when calls fail, are cut, or are aborted. */

import assert from "node:assert/strict";
import { randomBytes } from "node:crypto";
import { test } from "node:test";
import { Client, type SandmeshError } from "sandmesh";
import * as faults from "./faulty-proxy.js";
import { FaultyProxy, message } from "./faulty-proxy.js";
import { all, box as direct, numbers, readUntil, text, unique, waitUntil } from "./stack.js";

test("create to first output takes three calls, and a lost reply makes nothing twice", async (t) => {
  const { proxy, client } = await FaultyProxy.start(t);
  const labels = { job: unique() };
  proxy.inject("CreateSandbox", faults.cutAfter(0));
  proxy.inject("RunProcess", faults.cutAfter(0));
  {
    await using box = await client.create({ labels });
    assert.equal((await box.run("echo x >> once; cat once")).text, "x\n");
    const calls = proxy.take().filter((method) => method !== "WaitOperation");
    assert.deepEqual([...new Set(calls)], ["ExchangeApiKey", "CreateSandbox", "RunProcess"]);
    assert.equal(calls.length, 5);
    assert.equal((await box.run("cat once")).text, "x\n");
    assert.equal((await client.list({ labels })).length, 1);
    await (await client.get(box.id))[Symbol.asyncDispose]();
    assert.equal(await box.state(), "running");
  }
  assert.deepEqual(await client.list({ labels }), []);
});

test("an aborted create leaves no sandbox, though its reply never came", async (t) => {
  const { proxy, client } = await FaultyProxy.start(t);
  const [labels, stop] = [{ job: unique() }, new AbortController()];
  proxy.inject(
    "CreateSandbox",
    faults.withhold(() => stop.abort()),
  );
  await assert.rejects(client.create({ labels, signal: stop.signal }), { name: "AbortError" });
  assert.deepEqual(await client.list({ labels }), []);
  assert.equal((await client.reports.list({ labels })).length, 1);
});

test("a create says that it may have left a sandbox when its client is closed", async (t) => {
  const { proxy, client } = await FaultyProxy.start(t);
  proxy.inject("CreateSandbox", () => client.close());
  await assert.rejects(client.create(), (error: SandmeshError) =>
    /may be left behind/.test(String(error.notes)),
  );
});

test("an aborted run leaves no command, and one that was aborted before sends nothing", async (t) => {
  const { proxy, box } = await FaultyProxy.start(t);
  const [tag, stop, reason] = [unique(), new AbortController(), new Error("enough")];
  proxy.inject(
    "RunProcess",
    faults.withhold(() => stop.abort(reason)),
  );
  await assert.rejects(box.run("sleep 300", { tag, signal: stop.signal }), reason);
  const started = (await direct.processes()).filter(({ info }) => info.tag === tag);
  assert.deepEqual(await Promise.all(started.map(async (p) => (await p.wait()).signal)), [9]);
  proxy.take();
  await assert.rejects(box.run("true", { signal: stop.signal }), reason);
  assert.deepEqual(proxy.take(), []);
});

test("what a proxy answers in a gateway's place is retried, and so is a GOAWAY", async (t) => {
  const { proxy, box } = await FaultyProxy.start(t);
  proxy.inject("GetSandbox", ...[404, 500, 502, 503].map(faults.httpStatus));
  assert.equal(await box.state(), "running");
  const process = await box.start("echo a; read; echo b");
  const output = process.output();
  await output.next();
  for (const session of proxy.sessions) session.close();
  await process.write("\n");
  assert.deepEqual(
    (await all(output)).map(({ data }) => text(data)),
    ["b\n"],
  );
  assert.equal(proxy.take().filter((method) => method === "ReadOutput").length, 1);
});

test("a rate limit is waited out, no capacity is not, and retries end", async (t) => {
  const { proxy, box } = await FaultyProxy.start(t, { retryTimeoutMs: 900 });
  proxy.inject(
    "GetSandbox",
    faults.refuse(8, "RATE_LIMITED", 300),
    faults.refuse(8, "NO_CAPACITY"),
  );
  const began = performance.now();
  await assert.rejects(box.refresh(), { name: "CapacityError", reason: "NO_CAPACITY" });
  assert.ok(performance.now() - began >= 299);
  proxy.inject(
    "GetSandbox",
    ...Array.from({ length: 9 }, () => faults.refuse(14, "UNAVAILABLE", 500)),
  );
  await assert.rejects(box.refresh(), { name: "UnavailableError", retryAfter: 0.5 });
});

test("a stack that is not up is named with the fix, and a closed client says so", async () => {
  const client = new Client({ url: "127.0.0.1:1", apiKey: "smk_x", retryTimeoutMs: 100 });
  await assert.rejects(client.list(), { reason: "UNREACHABLE", message: /:1 .*sandmesh up/ });
  client.close();
  await assert.rejects(client.list(), { name: "ConfigurationError", reason: "CLIENT_CLOSED" });
});

test("output survives cuts in the middle of messages", async (t) => {
  const { proxy, box } = await FaultyProxy.start(t);
  proxy.inject("RunProcess", faults.cutAfter(70_000));
  proxy.inject("ReadOutput", faults.cutAfter(3), faults.answer(), faults.cutAfter(100_000));
  assert.equal((await box.run("seq 60000")).text, numbers(60_000));
  assert.equal(proxy.take().filter((method) => method === "ReadOutput").length, 4);
});

test("a silent stream is attached again, but a slow reader's is not", async (t) => {
  const { proxy, box } = await FaultyProxy.start(t);
  const process = await box.start("echo a; read; echo b");
  let wasSent = false;
  const attached = new Promise<void>((resolve) =>
    proxy.inject(
      "ReadOutput",
      faults.withhold(() => resolve(void (wasSent = true))),
    ),
  );
  const timers = t.mock.method(globalThis, "setTimeout");
  const output = process.output();
  const first = output.next();
  await attached;
  // Fires the timer of silence early.
  const silences = () => timers.mock.calls.filter(({ arguments: [, ms] }) => ms === 35_000);
  silences()[0]?.arguments[0]?.();
  assert.equal(text((await first).value?.data ?? Buffer.of()), "a\n");
  assert.ok(wasSent && silences().every(({ result }) => Reflect.get(result ?? {}, "_destroyed")));
  await process.write("\n");
  assert.deepEqual(
    (await all(output)).map(({ data }) => text(data)),
    ["b\n"],
  );
});

test("a gap is reported and marks the result, and repeated bytes are dropped", async (t) => {
  const { proxy, box } = await FaultyProxy.start(t);
  const process = await box.start("true");
  const chunk = (at: number, data: string) => message([1, message([1, 1], [2, at], [3, data])]);
  const gap = message([3, message([2, 10])]);
  const log = faults.answer(gap, chunk(10, "abc"), chunk(11, "bcd"), message([4, message([1, 1])]));
  proxy.inject("ReadOutput", log, log);
  const chunks = (await all(process.output())).map((c) => [c.gap, c.offset, text(c.data)]);
  assert.deepEqual(chunks, [
    [10, 10, "abc"],
    [0, 13, "d"],
  ]);
  assert.equal((await process.wait()).truncated, true);
  proxy.inject("ReadOutput", faults.answer(chunk(0, "a")));
  await assert.rejects(all(process.output({ reattach: false })), { name: "UnavailableError" });
});

test("input is not written twice, and waits past the retries for a living command", async (t) => {
  const { proxy, box } = await FaultyProxy.start(t, { retryTimeoutMs: 100 });
  const process = await box.start(["cat"]);
  const busy = Array.from({ length: 3 }, () => faults.refuse(14, "UNAVAILABLE", 120));
  proxy.inject("WriteInput", faults.cutAfter(0), ...busy);
  await process.write("once ");
  for (let repeat = 0; repeat < 2; repeat++) await process.write("only", { requestId: "mine" });
  await process.closeStdin();
  assert.equal((await process.wait()).text, "once only");
});

test("an image without bash costs one more call, once", async (t) => {
  const { proxy, box } = await FaultyProxy.start(t);
  proxy.inject("RunProcess", faults.refuse(3, "PROCESS_NOT_STARTED"));
  for (let repeat = 0; repeat < 2; repeat++)
    assert.equal((await box.run("echo $0")).text, "/bin/sh\n");
  assert.equal(proxy.take().filter((method) => method === "RunProcess").length, 3);
});

test("events resume where they were cut, and lists read every page", async (t) => {
  const { proxy, client, box } = await FaultyProxy.start(t);
  const event = (sequence: number) => message([1, message([1, sequence])], [4, sequence]);
  proxy.inject("WatchEvents", faults.answer(event(7)), faults.answer(event(8)));
  await using events = client.events();
  assert.deepEqual(
    [(await events.next()).value?.sequence, (await events.next()).value?.sequence],
    [7, 8],
  );
  assert.deepEqual(Buffer.concat(proxy.calls.at(-1)?.body ?? []).subarray(5), message([1, 7]));
  const page = (id: string, token: string) =>
    faults.answer(message([1, message([1, id])], [2, token]));
  proxy.inject("ListProcesses", page("a", "more"), page("b", ""));
  assert.deepEqual(
    (await box.processes()).map(({ id }) => id),
    ["a", "b"],
  );
  assert.match(text(Buffer.concat(proxy.calls.at(-1)?.body ?? [])), /more/);
});

test("a download resumes at its offset, and a damaged one is refused", async (t) => {
  const { proxy, box } = await FaultyProxy.start(t);
  const [path, data] = [`/tmp/${unique()}`, randomBytes(2 << 20)];
  await direct.files.write(path, data);
  proxy.inject("ReadFile", faults.cutAfter(1_200_000));
  assert.ok(
    data
      .subarray(5, -5)
      .equals(await box.files.read(path, { offset: 5, length: data.length - 10 })),
  );
  assert.equal(proxy.take().filter((method) => method === "ReadFile").length, 2);
  proxy.inject("ReadFile", faults.answer(message([2, message([2, "abc"])], [6, 3], [7, "00"])));
  await assert.rejects(box.files.read(path), { reason: "CHECKSUM_MISMATCH" });
});

test("a stream ends its call when it is left, aborted or dropped, even in a read", async (t) => {
  const { proxy, box } = await FaultyProxy.start(t);
  const process = await box.start("echo a; exec sleep 300");
  const stop = new AbortController();
  const [left, aborted] = [process.output(), process.output({ signal: stop.signal })];
  const readAndDrop = () => process.output().next();
  await Promise.all([left.next(), aborted.next(), readAndDrop()]);
  const reads = Promise.all([left.next(), assert.rejects(aborted.next(), { name: "AbortError" })]);
  await left.return();
  stop.abort();
  assert.equal((await reads)[0].done, true);
  await waitUntil("two calls to end", () => proxy.open <= 1);
  await waitUntil("the dropped call to end", () => (globalThis.gc?.(), proxy.open === 0));
  await process.kill();
});

test("a connection is added only when the others are full", async (t) => {
  const { proxy, box } = await FaultyProxy.start(t);
  const process = await box.start("echo a; exec sleep 300");
  assert.equal(proxy.sessions.size, 2);
  proxy.inject("ReadOutput", ...Array.from({ length: 150 }, () => () => undefined));
  const stop = new AbortController();
  const waits = Array.from({ length: 150 }, () => process.wait({ signal: stop.signal }));
  await waitUntil("every call to arrive", () => proxy.open === 150);
  await readUntil(process.output(), "a");
  assert.equal(proxy.sessions.size, 3);
  stop.abort();
  await Promise.all([...waits.map((wait) => assert.rejects(wait)), process.kill()]);
});
