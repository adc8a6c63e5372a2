// Builds what `npm pack` packs: dist/, and a copy of the project's licence.

import { execFileSync } from "node:child_process";
import { copyFileSync, cpSync, rmSync, writeFileSync } from "node:fs";
import { createRequire } from "node:module";

process.chdir(import.meta.dirname);
rmSync("dist", { recursive: true, force: true });
const tsc = createRequire(import.meta.url).resolve("typescript/bin/tsc");
execFileSync(process.execPath, [tsc, "--noEmit", "false"], { stdio: "inherit" });

// Node can `require` an ES module, so there is one copy of the code, and of each error class.
// TypeScript's `node16` mode does not know that, and needs types that are marked as CommonJS.
cpSync("dist/esm", "dist/commonjs-types", {
  recursive: true,
  filter: (path) => !/\.js(\.map)?$/.test(path),
});
writeFileSync("dist/commonjs-types/package.json", '{ "type": "commonjs" }\n');
copyFileSync("../../LICENSE", "LICENSE");
