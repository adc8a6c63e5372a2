/** The real stack that pytest has started, and what scenarios share. */

import assert from "node:assert/strict";
import { createHash, randomUUID } from "node:crypto";
import { mkdtempSync, readFileSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import type { TestContext } from "node:test";
import { setTimeout } from "node:timers/promises";
import { Client, type Chunk } from "sandmesh";

export function setting(name: string): string {
  const value = process.env[`TEST_${name}`];
  assert.ok(value, `TEST_${name} is not set`);
  return value;
}

/** It is never closed, so each file also shows that an idle client lets Node end. */
export const client = new Client();
export const box = client.sandbox(setting("SANDBOX"));

export const unique = () => `t${randomUUID().slice(0, 8)}`;
export const text = (data: Uint8Array) => Buffer.from(data).toString();
export const sha256 = (data: Uint8Array) => createHash("sha256").update(data).digest("hex");
export const numbers = (count: number) =>
  Array.from({ length: count }, (_, index) => `${index + 1}\n`).join("");

export async function all<T>(items: AsyncIterable<T>): Promise<T[]> {
  const found = [];
  for await (const item of items) found.push(item);
  return found;
}

export async function readUntil(chunks: AsyncIterable<Chunk>, wanted: string): Promise<void> {
  let seen = "";
  for await (const chunk of chunks) if ((seen += text(chunk.data)).includes(wanted)) return;
  assert.fail(`${wanted} is not in ${seen}`);
}

export async function waitUntil(what: string, condition: () => unknown): Promise<void> {
  const deadline = performance.now() + 120_000;
  while (!(await condition())) {
    assert.ok(performance.now() < deadline, `timed out waiting for ${what}`);
    await setTimeout(20);
  }
}

export function scratch(t: TestContext): string {
  const folder = mkdtempSync(join(tmpdir(), "sandmesh-"));
  t.after(() => rmSync(folder, { recursive: true }));
  return folder;
}

export function adminToken(): Promise<string> {
  return client.login(setting("ADMIN"), setting("PASSWORD")).then((token) => token.accessToken);
}

/** Kills the stack's gateway, which its supervisor starts again. */
export async function killGateway(): Promise<void> {
  type Status = { services: { name: string; pid: number | null; healthy: boolean }[] };
  const gateway = () =>
    (JSON.parse(readFileSync(setting("STATUS_FILE"), "utf8")) as Status).services.find(
      ({ name }) => name === "gateway",
    );
  await waitUntil("a healthy gateway", () => gateway()?.healthy);
  const pid = gateway()?.pid;
  assert.ok(pid);
  process.kill(pid, "SIGKILL");
  await waitUntil("the gateway to end", () => gateway()?.pid !== pid);
}
