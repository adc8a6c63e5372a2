// The `e2b` npm package, unmodified, against the stack that the environment names.
const assert = require("node:assert/strict");
const { Sandbox, CommandExitError } = require("e2b");

async function main() {
  const box = await Sandbox.create({ metadata: { client: "npm é" }, envs: { A: "1" } });
  try {
    assert.equal((await box.commands.run("echo $A")).stdout, "1\n");
    await assert.rejects(box.commands.run("exit 3"), CommandExitError);

    let changed;
    const change = new Promise((resolve) => (changed = resolve));
    const watch = await box.files.watchDir("/home/user", changed);
    await box.files.write("a", "héllo");
    assert.equal((await change).name, "a");
    await watch.stop();
    await box.files.write([{ path: "dir/é", data: "1" }, { path: "dir/c", data: "2" }]);
    assert.deepEqual((await box.files.list("dir")).map((entry) => entry.name), ["c", "é"]);
    assert.equal(await (await fetch(await box.downloadUrl("a"))).text(), "héllo");

    await box.pause();
    const query = { metadata: { client: "npm é" }, state: ["paused"] };
    const [paused] = await Sandbox.list({ query }).nextItems();
    const again = await Sandbox.connect(paused.sandboxId);
    assert.equal(await again.files.read("a"), "héllo");
  } finally {
    await box.kill();
  }
  assert.equal(await box.isRunning(), false);
  console.log("passed");
}

main();
