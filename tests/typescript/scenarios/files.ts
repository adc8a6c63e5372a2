/** Reading, writing, watching and copying files. */

import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { randomBytes } from "node:crypto";
import * as fs from "node:fs";
import { test } from "node:test";
import { cutAfter, FaultyProxy } from "./faulty-proxy.js";
import { all, box, scratch, sha256, unique } from "./stack.js";

const { files } = box;
const DESCRIBE = `find . -mindepth 1 -printf '%p %y %m %l\\n' | LC_ALL=C sort | od -c;
  find . -type f -printf '%n %Ts ' -exec sha256sum {} ';' | LC_ALL=C sort | od -c`;
const shell = (script: string, cwd: string) =>
  execFileSync("bash", ["-c", script], { cwd }).toString();

test("a file is written, read, moved and removed", async () => {
  const folder = `/tmp/${unique()}`;
  const path = `${folder}/a`;
  await assert.rejects(files.write(path, "x"), {
    reason: "FILE_NOT_FOUND",
    notes: ["to make missing directories, pass parents: true"],
  });
  const info = await files.write(path, "\ufeffhé\r\n", { parents: true, mode: 0o600 });
  assert.deepEqual(
    [info.size, info.mode, info.sha256],
    [8, 0o600, sha256(Buffer.from("\ufeffhé\r\n"))],
  );
  assert.equal(await files.readText(path), "\ufeffhé\r\n");
  assert.deepEqual(await files.read(path, { offset: -2 }), Uint8Array.of(13, 10));
  await assert.rejects(files.readText(path, { length: 5 }), { field: "encoding" });
  await assert.rejects(files.read(path, { maxBytes: 7 }), { reason: "LIMIT_EXCEEDED" });
  await assert.rejects(files.write(path, "", { exclusive: true }), { name: "ConflictError" });
  await files.mkdir(`${folder}/sub`);
  await files.move(path, `${folder}/__proto__`);
  const listed = (await files.list(folder)).map(({ name, type }) => `${name} ${type}`);
  assert.deepEqual(listed, ["__proto__ file", "sub directory"]);
  const { nextPageToken: pageToken } = await files.page(folder, { pageSize: 1 });
  assert.equal((await files.page(folder, { pageToken })).items[0]?.name, "sub");
  await files.remove(folder, { recursive: true });
  assert.equal(await files.exists(folder), false);
});

test("a producer may use its buffer again, and one that fails writes nothing", async () => {
  const [path, buffer, failure] = [`/tmp/${unique()}`, Buffer.alloc(3), new Error("no more")];
  function* pieces(fails: boolean) {
    for (const letter of "abc") yield buffer.fill(letter);
    if (fails) throw failure;
  }
  await files.write(path, pieces(false));
  await assert.rejects(files.write(path, pieces(true)), failure);
  await assert.rejects(files.write(path, fs.createReadStream("/no/such")), { code: "ENOENT" });
  assert.equal(await files.readText(path), "aaabbbccc");
});

test("a watch reports changes from the moment that it resolves", async () => {
  const folder = (await files.mkdir(`/tmp/${unique()}`)).path;
  const watch = await files.watch(folder);
  await box.run(`touch ${folder}/a; rm -r ${folder}`);
  const [first] = await all(watch);
  assert.deepEqual([first?.kind, first?.path], ["created", `${folder}/a`]);
});

test("a watch can be looped over without being awaited", async () => {
  const folder = (await files.mkdir(`/tmp/${unique()}`)).path;
  const watch = files.watch(folder);
  const changes = all(watch);
  await watch;
  await files.remove(folder);
  assert.equal((await changes)[0]?.kind, "removed");
  await assert.rejects(all(files.watch(folder)), { reason: "FILE_NOT_FOUND" });
});

test("an aborted write cancels a stream that has gone quiet, and leaves no file", async () => {
  const [path, stop] = [`/tmp/${unique()}`, new AbortController()];
  let wasCancelled = false;
  const source = {
    start: (queue: ReadableStreamDefaultController<Uint8Array>) => queue.enqueue(Buffer.of(1)),
    pull: () => stop.abort(),
    cancel: () => void (wasCancelled = true),
  };
  const quiet = new ReadableStream(source, { highWaterMark: 0 });
  await assert.rejects(files.write(path, quiet, { signal: stop.signal }), { name: "AbortError" });
  assert.deepEqual([await files.exists(path), wasCancelled], [false, true]);
});

test("a file is copied both ways with its mode and time", async (t) => {
  const [local, path, data] = [scratch(t), `/tmp/${unique()}`, randomBytes(1_300_000)];
  fs.writeFileSync(`${local}/a`, data, { mode: 0o750 });
  fs.utimesSync(`${local}/a`, 1e9, 1e9);
  let progress;
  await files.upload(`${local}/a`, path, { onProgress: (...step) => (progress = step) });
  assert.deepEqual(progress, [data.length, data.length]);
  await assert.rejects(files.download(path, `${local}/b`, { maxBytes: 1e6 }), {
    field: "maxBytes",
  });
  await assert.rejects(files.download(path, local), { reason: "WRONG_FILE_TYPE" });
  assert.deepEqual(fs.readdirSync(local), ["a"]);
  assert.deepEqual(await files.download(path, `${local}/b`), { size: data.length, skipped: [] });
  const { mode, mtimeMs } = fs.statSync(`${local}/b`);
  assert.deepEqual([mode & 0o7777, mtimeMs], [0o750, 1e12]);
  assert.ok(data.equals(fs.readFileSync(`${local}/b`)));
});

test("a directory is copied both ways as it is, across a cut, without what is excluded", async (t) => {
  const [from, to, path] = [scratch(t), `${scratch(t)}/copy`, `/tmp/${unique()}`];
  const long = "n".repeat(120);
  shell(
    `mkdir -p a/${long} empty skip; echo 1 > a/${long}/é; echo 2 > $'bad\\xff'; echo 3 > $'bad\\xfe'
     head -c 1500000 /dev/urandom > big; ln big hard; ln -s a/${long}/é link; : > nothing
     head -c 700000 /dev/zero > zeros; chmod 500 empty; mkfifo pipe; touch skip/a a/b.log`,
    from,
  );
  const sent = await files.upload(from, path, { exclude: ["skip/", "*.log"] });
  assert.deepEqual(sent, { size: 2_200_006, skipped: ["pipe"] });
  shell("rm -r skip a/b.log pipe", from);
  assert.equal((await box.run(DESCRIBE, { cwd: path })).text, shell(DESCRIBE, from));

  await box.run("mkdir .git; head -c 3000000 /dev/zero > .git/large; touch a/c.log", { cwd: path });
  const { proxy, box: faulty } = await FaultyProxy.start(t);
  proxy.inject("ReadArchive", (_, pass) => pass(), cutAfter(900_000));
  await faulty.files.download(path, to, { exclude: ".git\r\n*.log\r\n" });
  assert.equal(shell(DESCRIBE, to), shell(DESCRIBE, from));
  assert.equal(proxy.take().filter((method) => method === "ReadArchive").length, 3);

  await files.writeArchive(`${path}-2`, files.streamArchive(`${path}/a`));
  assert.equal(await files.readText(`${path}-2/${long}/é`), "1\n");
});
