/** Downloads from a guest that sends whatever it likes. The proxy fakes what it sends. */

import assert from "node:assert/strict";
import * as fs from "node:fs";
import { test } from "node:test";
import type { DownloadOptions } from "sandmesh";
import { answer, FaultyProxy, message } from "./faulty-proxy.js";
import { setting, sha256 } from "./stack.js";

const folder = setting("ARCHIVES");

test("nothing that a guest sends is written outside the destination", async (t) => {
  const { proxy, box } = await FaultyProxy.start(t);
  fs.mkdirSync(`${folder}/outside`, 0o755);
  fs.writeFileSync(`${folder}/outside/kept`, "kept");
  function download(name: string, options?: DownloadOptions) {
    const tar = fs.readFileSync(`${folder}/${name}.tar`);
    const sums = message([6, tar.length], [7, sha256(tar)]);
    const steps = [message([2, message([2, tar])]), message([4, ""])];
    proxy.inject("StatFile", answer(message([3, 2])));
    proxy.inject(
      "ReadArchive",
      answer(message([1, ""]), ...steps.map((s) => Buffer.concat([s, sums]))),
    );
    return box.files.download("any", `${folder}/${name}`, options);
  }

  const unsafe = fs.readdirSync(folder).filter((name) => name.startsWith("unsafe"));
  assert.ok(unsafe.length > 10);
  for (const name of unsafe) {
    await assert.rejects(download(name.slice(0, -4)), { reason: "UNSAFE_CONTENT" }, name);
  }
  assert.deepEqual(fs.readdirSync(`${folder}/unsafe-cut`), []);
  await assert.rejects(download("endless", { maxBytes: 1 }), { reason: "LIMIT_EXCEEDED" });
  assert.deepEqual(await download("replaces-links"), { size: 4, skipped: ["device"] });
  assert.equal(fs.lstatSync(`${folder}/replaces-links/file`).mode, 0o100755);

  assert.deepEqual(fs.readdirSync(`${folder}/outside`), ["kept"]);
  assert.equal(fs.readFileSync(`${folder}/outside/kept`, "utf8"), "kept");
  assert.equal(fs.statSync(`${folder}/outside/kept`).nlink, 1);
  assert.equal(fs.statSync(`${folder}/outside`).mode & 0o777, 0o755);
});

test("a listing that never ends is refused", async (t) => {
  const { proxy, box } = await FaultyProxy.start(t);
  proxy.inject("ListFiles", ...Array.from({ length: 200 }, () => answer(message([2, "more"]))));
  await assert.rejects(box.files.list(), { reason: "UNSAFE_CONTENT" });
});

test("a cell's results stay data, whatever their types are called", async (t) => {
  const { proxy, box } = await FaultyProxy.start(t);
  const pair = (key: string, value: string) => message([1, key], [2, value]);
  const display = message(
    [1, pair("__proto__", "text")],
    [1, pair("application/json", '{"__proto__": {"polluted": true}}')],
    [1, pair("broken/json", "{")],
    [2, pair("__proto__", "x")],
  );
  proxy.inject("RunCode", answer(message([1, ""]), message([4, display]), message([7, ""])));
  const { results, truncated } = await box.runCode("any");
  assert.deepEqual(Object.entries(results[0]?.text ?? {}), [["__proto__", "text"]]);
  assert.deepEqual(Object.entries(results[0]?.binary ?? {}), [["__proto__", Uint8Array.of(120)]]);
  assert.deepEqual(Object.keys(results[0]?.json["application/json"] ?? {}), ["__proto__"]);
  assert.deepEqual(
    [results[0]?.note, truncated],
    ["broken/json was left out: it is not JSON", true],
  );
});
