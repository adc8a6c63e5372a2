/** Templates from an image, an archive, a Dockerfile and a sandbox. */

import assert from "node:assert/strict";
import * as fs from "node:fs";
import { test } from "node:test";
import { all, client, scratch, setting, unique } from "./stack.js";

const { templates } = client;
const image = setting("IMAGE");
const login = { username: setting("REGISTRY_USER"), password: setting("REGISTRY_PASSWORD") };

test("an image is built on first use, and templates are built on it", async (t) => {
  let log = "";
  const onLog = (text: string) => (log += text);
  await using box = await client.create({ image, login, onLog });
  t.after(() => templates.delete(box.info.templateDigest));
  assert.match(log, /^Waiting for the template/);
  assert.equal((await box.run("echo $0 | tee /tmp/made")).text, "/bin/sh\n");
  const base = await templates.build(unique(), { sandbox: box.id });
  t.after(() => templates.delete(base.digest));
  assert.equal(base.provenance?.kind, "sandbox");

  const context = scratch(t);
  const saved = (text: string) => Buffer.from(`\ufeff${text.replaceAll("\n", "\r\n")}`, "utf16le");
  const steps =
    "COPY . /app\nRUN --mount=type=secret,id=s,mode=0444 echo $(find /app -type f | sort) $(wc -c < /run/secrets/s)";
  fs.writeFileSync(`${context}/Dockerfile`, saved(`FROM ${base.name}\n${steps}\n`));
  fs.writeFileSync(`${context}/.dockerignore`, saved("*\n!logs/keep\n!large\n"));
  fs.mkdirSync(`${context}/logs`);
  for (const name of ["logs/keep", "logs/drop", ".env"]) fs.writeFileSync(`${context}/${name}`, "");
  fs.writeFileSync(`${context}/large`, Buffer.alloc(5 << 20, "x"));
  log = "";
  const built = await templates.build(unique(), { context, secrets: { s: "hunter2" }, onLog });
  t.after(() => templates.delete(built.digest));
  assert.match(log, /\/app\/large \/app\/logs\/keep 7\b/);
  assert.equal(Buffer.concat(await all(templates.logs(built.name))).toString(), log);
  const alias = unique();
  await templates.tag(built.name, alias);
  assert.equal((await templates.prepare({ name: alias })).digest, built.digest);

  const [name, stop] = [unique(), new AbortController()];
  const dockerfile = `FROM ${base.name}\nRUN sleep 300`;
  const building = templates.build(name, {
    dockerfile,
    signal: stop.signal,
    onLog: () => stop.abort(),
  });
  await assert.rejects(building, { name: "AbortError" });
  assert.deepEqual(
    (await templates.builds({ name })).map(({ state }) => state),
    ["failed"],
  );
  const buildId = await templates.startBuild(name, { dockerfile });
  await templates.cancel(buildId);
  assert.equal((await templates.getBuild(buildId)).failure?.reason, "OPERATION_ABORTED");
});

test("an archive is built from a folder, a file or a Blob", async (t) => {
  const saved = setting("SAVED_IMAGE");
  for (const archive of [setting("IMAGE_LAYOUT"), saved, new Blob([fs.readFileSync(saved)])]) {
    const { name, cwd, provenance } = await templates.build(unique(), { archive });
    t.after(() => templates.delete(name));
    assert.deepEqual([provenance?.kind, cwd], ["archive", "/srv/app"]);
  }
});

test("a Dockerfile's mistakes are found before anything is uploaded", async (t) => {
  const context = scratch(t);
  await assert.rejects(templates.build("x", { context }), {
    field: "dockerfile",
    message: /cannot read/,
  });
  await assert.rejects(templates.build("x", { dockerfile: "Dockerfile" }), {
    message: /dockerfilePath/,
  });
  await assert.rejects(templates.build("x", { image, context }), { message: /one source/ });
  await assert.rejects(templates.check({ dockerfile: "FROM base\nRUM x" }), {
    reason: "INVALID_DOCKERFILE",
  });
});
