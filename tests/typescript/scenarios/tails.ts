/** The ring buffer behind `maxOutputBytes`, against the plain definition of a tail. */

import assert from "node:assert/strict";
import { test } from "node:test";

interface Tail {
  truncated: boolean;
  add(data: Uint8Array): void;
  bytes(): Uint8Array;
  text(): string;
}
const module = "./node_modules/sandmesh/dist/esm/commands/output.js";
const { Tail } = (await import(module)) as { Tail: new (limit: number) => Tail };

test("it has the last bytes, for every limit and every three sizes of chunk", () => {
  for (const limit of [0, 1, 2, 3, 5, 8, 13, Infinity]) {
    for (let sizes = 0; sizes < 1000; sizes++) {
      const [tail, whole] = [new Tail(limit), [] as number[]];
      for (const size of String(sizes).repeat(2)) {
        tail.add(Uint8Array.from({ length: Number(size) }, () => whole.push(whole.length + 1)));
        assert.deepEqual([...tail.bytes()], whole.slice(Math.max(0, whole.length - limit)));
        assert.equal(tail.truncated, whole.length > limit);
      }
    }
  }
});

test("its text drops a character that was cut in two", () => {
  const tail = new Tail(4);
  tail.add(Buffer.from("€€"));
  assert.equal(tail.text(), "€");
});
