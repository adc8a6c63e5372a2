/** Code cells and their contexts. */

import assert from "node:assert/strict";
import { test } from "node:test";
import { cutAfter, FaultyProxy } from "./faulty-proxy.js";
import { box, numbers, unique } from "./stack.js";

test("a cell has a value, keeps its variables, and gives an exception as data", async () => {
  const language = "javascript";
  const shown: unknown[] = [];
  const onResult = (result: unknown) => shown.push(result);
  const first = await box.runCode("var x = 6; console.log('é'); x * 7", { language, onResult });
  assert.deepEqual([first.text, first.stdout, first.results], ["42", "é\n", shown]);
  assert.deepEqual(await box.execution(first.processId), first);
  const { error } = await box.runCode("throw new RangeError(x)", { language });
  assert.deepEqual([error?.name, error?.value], ["RangeError", "6"]);
  await box.contexts.restart(language);
  assert.equal((await box.runCode("x", { language })).error?.name, "ReferenceError");
  await box.contexts.delete(language);
});

test("an abort, a timeout or a callback that throws stops the cell, and keeps its context", async () => {
  const context = await box.contexts.create(unique(), { language: "bash", user: "root" });
  await box.runCode("A=kept", { context });
  const [stop, failure, code] = [new AbortController(), new Error("enough"), "echo a; sleep 300"];
  const aborting = { context, signal: stop.signal, onStdout: () => stop.abort(failure) };
  await assert.rejects(box.runCode(code, aborting), failure);
  await assert.rejects(
    box.runCode(code, { context, onStdout: () => Promise.reject(failure) }),
    failure,
  );
  assert.equal((await box.runCode("echo $A $USER", { context })).stdout, "kept root\n");
  assert.equal((await box.runCode(code, { context, timeoutMs: 300 })).error?.name, "TimeoutError");
  assert.ok((await box.contexts.list()).some(({ name }) => name === context.name));
  await box.contexts.delete(context.name);
});

test("a cell's output survives a cut", async (t) => {
  const { proxy, box } = await FaultyProxy.start(t);
  proxy.inject("RunCode", cutAfter(100_000));
  assert.equal((await box.runCode("seq 60000", { language: "bash" })).stdout, numbers(60_000));
  assert.ok(proxy.take().includes("ReadCell"));
});
