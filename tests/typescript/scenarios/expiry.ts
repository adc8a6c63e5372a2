/** On a stack whose tokens last a few seconds, by the real clock. */

import assert from "node:assert/strict";
import { test } from "node:test";
import { AuthenticationError } from "sandmesh";
import { echoServer } from "./servers.js";
import { all, box, client, text, waitUntil } from "./stack.js";

test("handles, streams and uploads outlive their tokens, and a session alone does not", async (t) => {
  await using connection = await box.connect(await echoServer(t));
  const process = await box.start("echo a; read; echo b");
  const output = all(process.output());
  let sessions = 0;
  const renewing = client.attach(() => (sessions++, box.createSession()));
  await renewing.files.exists("/");
  // The newest token. Once it has expired, so have all of the above.
  const fixed = client.attach(await box.createSession());

  async function hasExpired() {
    const answer = await fixed.shells().catch((error: unknown) => error);
    return answer instanceof AuthenticationError && answer.reason === "TOKEN_EXPIRED";
  }
  async function* slowly() {
    yield "before ";
    await waitUntil("the tokens to expire", hasExpired);
    yield "after";
  }
  await box.files.write("slow", slowly());

  assert.equal(await renewing.files.readText("slow"), "before after");
  assert.equal(sessions, 2);
  await Promise.all([process.write("\n"), connection.write("late ")]);
  await connection.writeEof();
  assert.equal((await output).map(({ data }) => text(data)).join(""), "a\nb\n");
  assert.equal(text(Buffer.concat(await all(connection))), "late bye");
  assert.equal(await box.state(), "running");
});
