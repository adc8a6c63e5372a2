/** What a cell shows in the `interpreter` template. */

import assert from "node:assert/strict";
import { test } from "node:test";
import { client } from "./stack.js";

test("a table, a chart and a value come by MIME type", async () => {
  await using box = await client.create("interpreter");
  const { results, error } = await box.runCode(
    "import pandas; table = pandas.DataFrame({'é': [1, 2]}); table.plot(); table",
  );
  assert.equal(error, undefined);
  const [table, chart] = results;
  assert.match(table?.text["text/html"] ?? "", /<table.*<th>é<\/th>/s);
  const png = Buffer.from(chart?.binary["image/png"] ?? []).toString("latin1");
  assert.match(png, /^\x89PNG.*IEND.{4}$/s);
  const [value] = (await box.runCode("{'n': [1, None]}")).results;
  assert.deepEqual([value?.isValue, value?.json["application/json"]], [true, { n: [1, null] }]);
});
