/** The real gateway is killed while a stream and an upload are both under way. */

import assert from "node:assert/strict";
import { randomBytes } from "node:crypto";
import { test } from "node:test";
import { all, box, killGateway, numbers, sha256, unique } from "./stack.js";

test("a reader gets every byte once, and an upload that cannot be repeated resumes", async () => {
  const process = await box.start("seq 50000; read; seq 50001 100000");
  const output = process.output();
  const first = (await output.next()).value;
  assert.ok(first);
  const rest = all(output);
  const [path, data] = [`/tmp/${unique()}`, randomBytes(6 << 20)];
  async function* pieces() {
    yield data.subarray(0, 3 << 20);
    await killGateway();
    yield data.subarray(3 << 20);
  }
  assert.equal((await box.files.write(path, pieces())).sha256, sha256(data));
  await process.write("\n");
  const seen = Buffer.concat([first, ...(await rest)].map((chunk) => chunk.data));
  assert.equal(seen.toString(), numbers(100_000));
  assert.equal((await box.run(["sha256sum", path])).text.slice(0, 64), sha256(data));
});
