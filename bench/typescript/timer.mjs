// Runs `true` in a sandbox for each line of input, and prints the milliseconds that it took.

import { createInterface } from "node:readline";
import { Client } from "sandmesh";

const box = await new Client().get(process.argv[2]);
const lines = createInterface({ input: process.stdin })[Symbol.asyncIterator]();
while (!(await lines.next()).done) {
  const began = performance.now();
  const { exitCode } = await box.run(["true"]);
  const took = performance.now() - began;
  if (exitCode !== 0) throw new Error(`true ended with ${exitCode}`);
  console.log(took);
}
