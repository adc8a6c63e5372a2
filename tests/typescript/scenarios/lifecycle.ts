/** Parking, forking, snapshots, changes, usage and reports. */

import assert from "node:assert/strict";
import { randomBytes } from "node:crypto";
import { test } from "node:test";
import { FaultyProxy, withhold } from "./faulty-proxy.js";
import { box as shared, client, sha256, unique, waitUntil } from "./stack.js";

test("a job parks, forks, rolls back and cleans up, and its report stays", async () => {
  const labels = { job: unique() };
  const annotations = Object.fromEntries([
    ["a=%b", "c=d"],
    ["__proto__", "x"],
  ]) as Record<string, string>;
  let id;
  {
    await using box = await client.create("base", { labels, annotations });
    id = box.id;
    assert.deepEqual({ ...(await client.list({ annotations }))[0]?.info.annotations }, annotations);
    const process = await box.start("read line; echo got $line");
    await box.pause();
    await box.suspend();
    assert.equal(await box.state(), "suspended");
    await box.wake();
    const [child] = await box.fork({ children: [{ labels: { role: "child" } }] });
    assert.ok(child);
    const copy = await child.process(process.id);
    await Promise.all([process.write("parent\n"), copy.write("child\n")]);
    const results = await Promise.all([process.wait(), copy.wait()]);
    assert.deepEqual(
      results.map(({ text }) => text),
      ["got parent\n", "got child\n"],
    );

    const page = await client.page({ labels, newestFirst: true, pageSize: 1, state: "running" });
    assert.deepEqual([page.items[0]?.id, Boolean(page.nextPageToken)], [child.id, true]);
    assert.equal((await client.list({ labels: { ...labels, role: null } })).length, 1);

    const snapshot = await box.snapshot({ labels });
    await box.files.write("notes", "one\n");
    const { changes, diff } = await box.changes({ since: snapshot, diff: true, paths: ["notes"] });
    assert.deepEqual([changes.map(({ kind }) => kind), diff.endsWith("+one\n")], [["added"], true]);
    await box.rollback(snapshot);
    assert.equal(await box.files.exists("notes"), false);
    assert.deepEqual(
      (await client.snapshots.list({ labels })).map((s) => s.id),
      [snapshot.id],
    );
    await client.snapshots.delete(snapshot.id);
    assert.ok((await box.usage()).memoryBytes > 0);
    await box.restart({ memoryMib: 384 });
    assert.equal(box.info.resources.memoryMib, 384);
  }
  assert.equal((await client.purge({ labels })).length, 1);
  const report = await client.reports.get(id);
  assert.deepEqual([report.state, report.commands[0]?.outcome?.exitCode], ["deleted", 0]);
  assert.equal((await client.reports.total({ labels })).sandboxes, 2);
  const totals = await client.reports.totalsByLabel("role", { labels });
  assert.deepEqual(totals.map(({ group }) => group).sort(), ["", "child"]);
  await client.reports.delete(id);
  assert.equal(await client.reports.purge({ labels }), 1);
});

test("an aborted fork leaves no child, and keeps its parent", async (t) => {
  const { proxy, box } = await FaultyProxy.start(t);
  const [labels, stop] = [{ job: unique() }, new AbortController()];
  proxy.inject(
    "ForkSandbox",
    withhold(() => stop.abort()),
  );
  await assert.rejects(box.fork({ labels, signal: stop.signal }), { name: "AbortError" });
  assert.deepEqual([await client.list({ labels }), await box.state()], [[], "running"]);
});

test("an upload that is larger than the client's window arrives whole", async () => {
  const data = randomBytes(40 << 20);
  assert.equal((await shared.files.write("large", new Blob([data]))).sha256, sha256(data));
  await shared.files.remove("large");
});

test("a sandbox's use is sampled", async () => {
  await waitUntil("a sample", async () => (await shared.usageSamples()).length);
  assert.equal((await shared.usageSamples())[0]?.intervalMs, 5000);
  assert.deepEqual(await shared.usageSamples({ endTime: new Date(1e12) }), []);
});
