// A data assistant's cells through the npm package `@e2b/code-interpreter`, with its defaults.
const assert = require("assert");
const { Sandbox } = require("@e2b/code-interpreter");

async function main() {
  const box = await Sandbox.create();
  try {
    const rows = Array.from({ length: 50_000 }, (_, i) => `${"abc"[i % 3]},${i % 7}`);
    await box.files.write("/data/sales.csv", `shop,sold\n${rows.join("\n")}\n`);
    const shown = [];
    const ran = await box.runCode(
      `import os, pandas, seaborn, matplotlib.pyplot as plt
totals = pandas.read_csv("/data/sales.csv").groupby("shop", as_index=False).sum()
seaborn.barplot(totals, x="shop", y="sold"); plt.show()
print(os.getuid(), os.getcwd())
totals`,
      { onResult: (result) => shown.push(result), timeoutMs: 120_000 },
    );
    assert.equal(ran.error, undefined);
    assert.deepEqual(ran.logs.stdout, ["0 /home/user\n"]);
    const [{ chart, png }, { data }] = shown;
    assert.ok(png.startsWith("iVBOR"));
    assert.deepEqual(data.shop, ["a", "b", "c"]);
    assert.deepEqual(chart.elements.map(({ label, value }) => [label, value]), data.shop.map((shop, i) => [shop, data.sold[i]]));
    for (const [kind, key] of [["barplot", "group"], ["lineplot", "label"]]) {
      const code = `seaborn.${kind}(x=[1, 2, 1, 2], y=[1, 2, 3, 4], hue=[*"ppqq"], errorbar=None);`;
      const [{ chart }] = (await box.runCode(code, { timeoutMs: 120_000 })).results;
      assert.deepEqual([...new Set(chart.elements.map((each) => each[key]))], ["p", "q"]);
    }

    const context = await box.createCodeContext({ language: "ts", cwd: "/root" });
    await box.runCode("import { sep } from 'path'; enum E { A = 2 }; const n: number = await E.A", { context });
    assert.equal((await box.runCode("`${n as number}${sep}`", { context })).text, "2/");
    assert.equal((await box.runCode("let x: = 1", { context })).error.name, "SyntaxError");
    await box.removeCodeContext(context);
  } finally {
    await box.kill();
  }
  console.log("passed");
}

main();
