/** Where a client's address and key come from. Each server here only notes what it is sent. */

import assert from "node:assert/strict";
import { once } from "node:events";
import { mkdirSync, mkdtempSync, rmSync, writeFileSync } from "node:fs";
import { createServer } from "node:http2";
import type { AddressInfo } from "node:net";
import { tmpdir } from "node:os";
import { test, type TestContext } from "node:test";
import { inspect } from "node:util";
import { Client, type ClientOptions } from "sandmesh";

/** Starts a fake gateway that refuses each key, and returns its URL. */
async function keyTaker(t: TestContext): Promise<string> {
  const server = createServer().on("stream", (stream) =>
    stream.once("data", (body: Buffer) => {
      const headers = { "grpc-status": 16, "grpc-message": body.subarray(7).toString() };
      stream.respond({ "content-type": "application/grpc", ...headers }, { endStream: true });
    }),
  );
  await once(server.listen(0, "127.0.0.1"), "listening");
  t.after(() => server.close());
  return `http://127.0.0.1:${(server.address() as AddressInfo).port}`;
}

/** Returns where a client goes, and the key that arrives there. */
async function used(options: ClientOptions, env: NodeJS.ProcessEnv = {}): Promise<string> {
  Object.assign(process.env, env);
  await using client = new Client(options);
  for (const name of Object.keys(env)) delete process.env[name];
  const { message } = (await client.identity().catch((error: unknown) => error)) as Error;
  return `${client.url} ${message.split(":")[0]}`;
}

function profile(t: TestContext, content: string | Buffer): string {
  const home = (process.env.HOME = mkdtempSync(`${tmpdir()}/sandmesh-`));
  t.after(() => rmSync(home, { recursive: true }));
  mkdirSync(`${home}/.config/sandmesh`, { recursive: true });
  writeFileSync(`${home}/.config/sandmesh/profile.toml`, content);
  return home;
}

test("options beat variables, which beat the profile, whose key goes nowhere else", async (t) => {
  const [own, other] = [await keyTaker(t), await keyTaker(t)];
  profile(t, `version = 1\nurl = "${own}"\napi_key = "saved"\n`);
  const env = { SANDMESH_URL: other, SANDMESH_API_KEY: " variable\n" };
  assert.equal(await used({}), `${own} saved`);
  assert.equal(await used({ url: `${own}/v1/` }), `${own} saved`);
  assert.equal(await used({}, env), `${other} variable`);
  assert.equal(await used({ url: own, apiKey: "given" }, env), `${own} given`);
  assert.equal(await used({ url: other }), `${other} no API key`);
  assert.equal(await used({}, { SANDMESH_URL: other }), `${other} no API key`);
  assert.equal(await used({ apiKey: "" }, { SANDMESH_API_KEY: "stronger" }), `${own} no API key`);
  assert.equal(await used({ accessToken: "" }), `${own} accessToken is empty; log in first`);
  assert.equal(await used({}, { SANDMESH_HOME: "~/none" }), "http://127.0.0.1:7070 no API key");
  process.env.http_proxy = other.replace(/\d+$/, "1");
  assert.equal(await used({}), `${own} saved`);
});

test("a profile that was saved on Windows reads the same", async (t) => {
  const url = await keyTaker(t);
  const text = `\ufeffURL = '${url}'\r\napi-key = " saved "\r\n`;
  const utf16 = () => Buffer.from(text, "utf16le");
  for (const content of [text, utf16(), utf16().swap16(), utf16().subarray(2)]) {
    profile(t, content);
    assert.equal(await used({}), `${url} saved`);
  }
});

test("a bad profile is refused with its cause and without its key, if it is needed", (t) => {
  const cases: [string | Buffer, RegExp][] = [
    ['url = "a"\napi_key = “smk_secret”', /line 2 .*U\+201C/],
    ['url = "a"\nkey = "smk_secret"', /"key" is not one of its keys/],
    ['url = "a"', /"api_key" is missing/],
    ["version = 2", /upgrade/],
    [Buffer.from("# é\n", "latin1"), /save it as UTF-8/],
  ];
  for (const [content, message] of cases) {
    profile(t, content);
    assert.throws(() => new Client(), { name: "ConfigurationError", message });
    assert.throws(
      () => new Client(),
      (error) => !inspect(error).includes("smk_secret"),
    );
    assert.equal(new Client({ url: "a:1", apiKey: "given" }).url, "http://a:1");
  }
});

test("URLs are read as typed, and a bad setting is refused without being quoted", (t) => {
  const home = profile(t, 'url = "a"\napi_key = "b"');
  assert.equal(new Client({ url: " HTTPS://Example.test/x?y " }).url, "https://example.test");
  assert.equal(new Client({ url: "[::1]:7070" }).url, "http://[::1]:7070");
  for (const url of ["", "ftp://a", "http://user:secret@a", "a:secret"]) {
    assert.throws(() => new Client({ url }), { message: /^url is not a URL such as [^@]*7070$/ });
  }
  assert.throws(() => new Client({ caFile: `${home}/none` }), { message: /^caFile: cannot read/ });
  assert.throws(() => new Client({ caFile: "~/.config/sandmesh/profile.toml" }), {
    message: /PEM/,
  });
  assert.throws(() => new Client({ api_key: "x" } as never), { message: /did you mean apiKey/ });
});
