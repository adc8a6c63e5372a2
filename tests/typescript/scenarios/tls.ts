/** On a stack of its own, whose certificate is for `*.sandmesh.test` and from its own CA. */

import assert from "node:assert/strict";
import { once } from "node:events";
import { createServer } from "node:http";
import { connect, type AddressInfo } from "node:net";
import { test } from "node:test";
import { Client } from "sandmesh";
import { adminToken, all, box, client, scratch, setting, text } from "./stack.js";

test("the profile says what to trust, and for which name", async () => {
  assert.match(client.url, /^https:\/\/127/);
  assert.equal((await box.run("echo hi")).text, "hi\n");
});

test("elsewhere it takes a CA file and the right name, also through a proxy", async (t) => {
  const { port } = new URL(client.url);
  const tunnels: (string | undefined)[] = [];
  const proxy = createServer().on("connect", (request, socket) => {
    tunnels.push(request.url);
    socket.write("HTTP/1.1 200 OK\r\n\r\n");
    const upstream = connect(Number(port), "127.0.0.1").on("error", () => socket.destroy());
    socket
      .on("error", () => upstream.destroy())
      .pipe(upstream)
      .pipe(socket);
  });
  await once(proxy.listen(0, "127.0.0.1"), "listening");
  const before = process.env;
  const https_proxy = `http://127.0.0.1:${(proxy.address() as AddressInfo).port}`;
  process.env = { ...before, SANDMESH_HOME: scratch(t), https_proxy };
  t.after(() => void ((process.env = before), proxy.close()));
  async function identify(host: string, caFile?: string) {
    const url = `https://${host}:${port}`;
    await using remote = new Client({ url, caFile, apiKey: setting("API_KEY"), retryTimeoutMs: 0 });
    return await remote.identity();
  }
  await assert.rejects(identify("127.0.0.1", setting("CA_FILE")), { message: /another name/ });
  assert.deepEqual(tunnels, []);
  await assert.rejects(identify("api.sandmesh.test"), { message: /SANDMESH_CA_FILE/ });
  assert.equal((await identify("api.sandmesh.test", setting("CA_FILE"))).project.name, "default");
  assert.equal(tunnels.at(-1), `api.sandmesh.test:${port}`);
});

test("a stream outlives the end of every token on both planes", async () => {
  const process = await box.start("echo a; read; echo b");
  const output = process.output();
  await output.next();
  const rest = all(output);
  const admin = new Client({ accessToken: await adminToken() });
  const doomed = all(admin.events());
  const ended = assert.rejects(doomed, { reason: "TOKEN_REVOKED" });
  await admin.keys.rotateSigningKey({ revokePrevious: true });
  await ended;
  await process.write("\n");
  assert.deepEqual(
    (await rest).map(({ data }) => text(data)),
    ["b\n"],
  );
  assert.equal(await box.state(), "running");
});
