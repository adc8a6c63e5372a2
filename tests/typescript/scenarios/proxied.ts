/** Behind Traefik, which allows 100 calls on a connection, and cuts a request after 23 seconds. */

import assert from "node:assert/strict";
import { createHash } from "node:crypto";
import { test } from "node:test";
import { setTimeout } from "node:timers/promises";
import { Client } from "sandmesh";
import { echoServer } from "./servers.js";
import { all, setting, unique } from "./stack.js";

const LONGER_THAN_A_REQUEST_MS = 25_000;
const options = { url: setting("URL"), dataUrl: setting("DATA_URL"), apiKey: setting("API_KEY") };
const box = new Client(options).sandbox(setting("SANDBOX"));

async function* trickle(sent: string[]) {
  for (const end = performance.now() + LONGER_THAN_A_REQUEST_MS; performance.now() < end;) {
    yield `${sent.push(`${sent.length + 1} `)} `;
    await setTimeout(100);
  }
}

test("an upload and connections outlast a request, beside more streams than a connection has", async (t) => {
  const port = await echoServer(t);
  const process = await box.start("echo a; read");
  const outputs = Array.from({ length: 120 }, () => process.output());
  await Promise.all(outputs.map((output) => output.next()));
  await using busy = await box.connect(port);
  await using silent = await box.connect(port);
  const [uploaded, written]: [string[], string[]] = [[], []];
  const echoes = Promise.all([all(busy), all(silent)]);
  const upload = box.files.write(`/tmp/${unique()}`, trickle(uploaded));
  for await (const piece of trickle(written)) await busy.write(piece);
  await silent.write("late ");
  await Promise.all([busy.writeEof(), silent.writeEof(), process.write("\n")]);
  const texts = (await echoes).map((pieces) => Buffer.concat(pieces).toString());
  assert.deepEqual(texts, [`${written.join("")}bye`, "late bye"]);
  assert.equal((await upload).sha256, createHash("sha256").update(uploaded.join("")).digest("hex"));
  assert.deepEqual((await Promise.all(outputs.map(all))).flat(), []);
});
