// The builder of the `e2b` npm package, unmodified, with files in a given folder.
const assert = require("node:assert/strict");
const fs = require("node:fs");
const { Sandbox, Template, waitForTimeout } = require("e2b");

async function main() {
  process.chdir(process.argv[2]);
  fs.mkdirSync("src");
  fs.writeFileSync("src/é.txt", "from npm");
  const template = Template({ fileContextPath: "." })
    .fromTemplate("small")
    .copy(".", "/app", { user: "root" })
    // Longer than the default time of one try.
    .setStartCmd("cp /app/src/* /srv/note.txt /code", waitForTimeout(21_000));
  const info = await Template.build(template, "npm:v1");
  assert.equal((await Template.getTags("npm"))[0].buildId, info.buildId);
  const box = await Sandbox.create(`npm:${info.buildId}`);
  try {
    assert.equal((await box.commands.run("cat /code/*")).stdout, "copiedfrom npm");
    assert.equal((await box.getInfo()).memoryMB, 1024);
  } finally {
    await box.kill();
  }
  console.log("passed");
}

main();
