/** Connections, forwards and previews. */

import assert from "node:assert/strict";
import { randomBytes } from "node:crypto";
import { once } from "node:events";
import { connect } from "node:net";
import { test } from "node:test";
import { echoServer } from "./servers.js";
import { all, box, text } from "./stack.js";

test("connections and forwards carry bytes both ways, with half-close", async (t) => {
  const [port, data] = [await echoServer(t), randomBytes(1 << 20)];
  const expected = Buffer.concat([data, Buffer.from("bye")]);
  await using connection = await box.connect(port);
  const echoed = all(connection);
  await connection.write(data);
  await connection.writeEof();
  assert.ok(expected.equals(Buffer.concat(await echoed)));
  await assert.rejects(connection.write("late"), { reason: "CONNECTION_CLOSED" });

  const forward = await box.forward(port);
  const exchange = () => all<Buffer>(connect(forward.localPort, "127.0.0.1").end(data));
  for (const answer of await Promise.all([exchange(), exchange()])) {
    assert.ok(expected.equals(Buffer.concat(answer)));
  }
  await assert.rejects(box.forward(port, { localPort: forward.localPort }), {
    reason: "CANNOT_LISTEN",
  });
  const idle = connect(forward.localPort, "127.0.0.1");
  idle.write("a");
  await once(idle, "data");
  await Promise.all([assert.rejects(once(idle, "end"), { code: "ECONNRESET" }), forward.close()]);

  const stop = new AbortController();
  const aborted = await box.connect(port, { signal: stop.signal });
  await aborted.write("a");
  assert.equal(text((await aborted.read()) ?? Buffer.of()), "a");
  await Promise.all([
    assert.rejects(aborted.read(), { name: "AbortError" }),
    Promise.resolve(stop.abort()),
  ]);
});

test("a port where nothing listens is an error, and resets a forwarded connection", async () => {
  await assert.rejects(box.connect(9), { name: "StateError", reason: "CONNECTION_REFUSED" });
  await assert.rejects(box.connect(0), { field: "port" });
  const reasons: string[] = [];
  await using forward = await box.forward(9, { onError: ({ reason }) => reasons.push(reason) });
  await assert.rejects(all(connect(forward.localPort, "127.0.0.1")), { code: "ECONNRESET" });
  assert.deepEqual(reasons, ["CONNECTION_REFUSED"]);
});

test("a preview is made, listed and revoked", async () => {
  const preview = await box.preview(8000, { path: "/docs", ttlMs: 60_000 });
  assert.match(preview.url, /^http:\/\/8000-.*ticket=/);
  assert.deepEqual(
    (await box.previews()).map(({ origin }) => origin),
    [preview.origin],
  );
  await box.revokePreview(preview);
  assert.deepEqual(await box.previewsPage(), { items: [] });
});
