// What a coding agent does: runs a failing test, fixes the code, and shows what it changed.
//
// In a project with the package `sandmesh` and "type": "module": npx tsx fix-and-test.ts

import { Client } from "sandmesh";

const client = new Client();
await using box = await client.create("base", { labels: { example: "typescript" } });

async function test(when: string) {
  const run = await box.start(["python3", "-B", "test.py"], { cwd: "app", timeoutMs: 60_000 });
  for await (const chunk of run.output()) process.stdout.write(chunk.data);
  console.log(`${when}: exit code ${run.info.outcome?.exitCode}`);
}

await box.files.write("app/sums.py", "def add(a, b):\n    return a - b\n", { parents: true });
await box.files.write("app/test.py", "from sums import add\nassert add(2, 2) == 4\n");
await test("before the fix");

const before = await box.snapshot({ ttlMs: 600_000 });
const source = await box.files.readText("app/sums.py");
await box.files.write("app/sums.py", source.replace("a - b", "a + b"));
await test("after the fix");

console.log((await box.changes({ since: before, paths: ["app"], diff: true })).diff);
await client.snapshots.delete(before.id);
