// Bundles the console into the folder that the gateway serves. Plain JavaScript, for Node 18.

import { createHash } from "node:crypto";
import { mkdir, readFile, readdir, rename, rm, writeFile } from "node:fs/promises";
import { basename, dirname, join } from "node:path";
import { fileURLToPath } from "node:url";

import { build } from "esbuild";

const HERE = dirname(fileURLToPath(import.meta.url));
const STATIC = join(HERE, "../services/gateway/sandmesh_gateway/console/static");
const ASSETS = "/console/assets";

/** Makes xterm.js set styles through the CSSOM, which the Content-Security-Policy allows. */
const xtermWithoutInlineStyles = {
  name: "xterm-without-inline-styles",
  setup(bundler) {
    bundler.onLoad({ filter: /@xterm[\\/]xterm[\\/]lib[\\/]xterm\.mjs$/ }, async ({ path }) => {
      let code = await readFile(path, "utf8");
      const replace = (pattern, replacement, expected) => {
        const found = code.match(pattern)?.length ?? 0;
        if (found !== expected) {
          throw new Error(`xterm.js has changed: ${pattern} matches ${found}, not ${expected}`);
        }
        code = code.replace(pattern, replacement);
      };
      // The element is defined in src/terminal/adoptedStyle.ts.
      replace(/createElement\("style"\)/g, 'createElement("adopted-style")', 3);
      replace(/\.setAttribute\("style",(`[^`]*`)\)/g, ".style.cssText=$1", 1);
      return { contents: code };
    });
  },
};

/** Gathers the licence of each package that has code in the bundle. */
async function licenses(inputs) {
  const packageOf = (input) => /^.*node_modules\/(@[^/]+\/)?[^/]+/.exec(input)?.[0];
  const read = (...path) => readFile(join(HERE, ...path), "utf8");
  const notices = [];
  for (const folder of [...new Set(inputs.map(packageOf))].filter(Boolean).sort()) {
    const about = JSON.parse(await read(folder, "package.json"));
    const names = await readdir(join(HERE, folder));
    const files = names.filter((name) => /^(licen[cs]e|notice)/i.test(name));
    const texts = new Set(await Promise.all(files.map((name) => read(folder, name))));
    // Some packages have their notices only at the top of each source file.
    for (const input of files.length ? [] : inputs.filter((each) => packageOf(each) === folder)) {
      texts.add(/^\/\/ Copyright.*\n(\/\/.*\n)*/.exec(await read(input))?.[0] ?? "");
    }
    notices.push([`${about.name} ${about.version} (${about.license})`, ...texts].join("\n\n"));
  }
  return notices.join(`\n\n${"=".repeat(80)}\n\n`);
}

/** Renames the file into place, since the gateway may read it at any moment. */
async function publish(name, content) {
  const draft = join(STATIC, `.${name}.${process.pid}`);
  await writeFile(draft, content);
  await rename(draft, join(STATIC, name));
}

const { outputFiles, metafile } = await build({
  absWorkingDir: HERE,
  entryPoints: ["src/main.tsx"],
  conditions: ["sandmesh-source"],
  bundle: true,
  // One script: an open page must need no more files, which an upgrade may have replaced.
  splitting: false,
  format: "esm",
  target: ["chrome123", "firefox128", "safari17.5"],
  minify: true,
  legalComments: "eof",
  loader: { ".svg": "file" },
  entryNames: "[name]-[hash]",
  publicPath: ASSETS,
  outdir: STATIC,
  plugins: [xtermWithoutInlineStyles],
  metafile: true,
  write: false,
});

const files = new Map(outputFiles.map((file) => [basename(file.path), file.contents]));
const notices = await licenses(Object.keys(metafile.inputs));
const hash = createHash("sha256").update(notices).digest("hex").slice(0, 8);
files.set(`licenses-${hash}.txt`, notices);

const template = await readFile(join(HERE, "index.html"), "utf8");
const page = template.replace(/\{\{(\w+)\.(\w+)\}\}/g, (placeholder, stem, extension) => {
  const name = [...files.keys()].find((n) => n.startsWith(`${stem}-`) && n.endsWith(extension));
  if (!name) throw new Error(`the bundle has no file for ${placeholder}`);
  return `${ASSETS}/${name}`;
});
// Last, so that the page never names a file that is not there yet.
files.set("index.html", page);

await mkdir(STATIC, { recursive: true });
for (const [name, content] of files) await publish(name, content);
for (const name of await readdir(STATIC)) {
  if (!files.has(name)) await rm(join(STATIC, name), { recursive: true });
}
console.log(`Built the console: ${files.size} files in ${STATIC}`);
