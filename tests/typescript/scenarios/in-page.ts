/** What a web page does with the SDK. `test_browser.py` calls these, and judges what they return. */

import { Client, type SandmeshError, type SessionSource } from "sandmesh";

declare function killGateway(): Promise<unknown>;

const attach = (session: SessionSource) => new Client().attach(session);
const failure = (call: Promise<unknown>) =>
  call.catch((error: unknown) => error) as Promise<SandmeshError>;
const decoder = new TextDecoder();

export async function commands(session: SessionSource) {
  const box = attach(session);
  const { text, exitCode } = await box.run("echo $GREETING $(cat); exit 3", { stdin: "é" });
  const process = await box.start("read; stty size", { pty: { rows: 30, columns: 100 } });
  await process.write("\n");
  const terminal = (await process.wait()).text.includes("30 100");
  const { name, reason } = await failure(box.run(["no-such-program"]));
  return { secure: isSecureContext, text, exitCode, terminal, error: [name, reason] };
}

export async function files(session: SessionSource) {
  const { files } = attach(session);
  const path = "/tmp/a b+#&%.bin";
  const data = Uint8Array.from({ length: 3 << 20 }, (_, index) => index % 251);
  const { sha256, mode } = await files.write(path, new File([data], "a"), { mode: 0o600 });
  const copy = await files.read(path);
  await files.write("/tmp/page/a", new Blob(["from ", "pieces"]).stream(), { parents: true });
  await files.writeArchive("/tmp/page-copy", files.streamArchive("/tmp/page"));
  const errors = await Promise.all([
    failure(files.write("/no/such", "x")),
    failure(files.write(path, data, { exclusive: true })),
    failure(files.download(path, "local")),
  ]);
  return {
    sha256,
    mode,
    isSame: copy.length === data.length && copy.every((byte, index) => byte === data[index]),
    unpacked: await files.readText("/tmp/page-copy/a"),
    errors: errors.map(({ reason }) => reason),
  };
}

/** Opens and leaves more streams than a browser has connections to one host. */
export async function leaveStreams(session: SessionSource) {
  const box = attach(session);
  const signal = AbortSignal.timeout(120_000);
  const process = await box.start("echo a; exec sleep 300");
  for (let count = 0; count < 8; count++) {
    await using output = process.output({ signal });
    await output.next();
    void output.next();
  }
  await process.kill({ signal });
  return (await box.run("echo free", { signal })).text;
}

export async function manage(url: string) {
  return (await failure(new Client({ url, accessToken: "any", retryTimeoutMs: 0 }).list())).message;
}

export async function logInAndManage(url: string, login: [string, string], sandboxId: string) {
  const { accessToken } = await new Client({ url }).login(...login);
  const client = new Client({ url, accessToken });
  await using events = client.events({ sandboxId, afterSequence: 0 });
  const [box] = await client.list();
  return {
    labels: (await box?.update({ labels: { by: "page" } }))?.labels,
    text: (await box?.run("echo hi"))?.text,
    firstEvent: (await events.next()).value?.state,
    field: (await failure(client.create({ vcpus: 0 }))).field,
  };
}

export async function readAcrossKill(session: SessionSource) {
  const process = await attach(session).start("seq 1000; read; seq 1001 2000");
  let seen = "";
  for await (const { data } of process.output()) {
    if (!seen) await killGateway().then(() => process.write("\n"));
    seen += decoder.decode(data);
  }
  return seen;
}
