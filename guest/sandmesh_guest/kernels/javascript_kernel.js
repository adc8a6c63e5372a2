// Runs JavaScript cells in Node, as a browser's console does: with `await` at the top, and with
// `let` and `const` that a later cell may declare again. `__init__.py` has the protocol.
"use strict";

const fs = require("fs");

// Node has no `dup2`, but a new descriptor is always the lowest that is free.
function reopen(descriptor, path, flags) {
  fs.closeSync(descriptor);
  fs.openSync(path, flags);
}

const requests = fs.openSync("/proc/self/fd/0", "r");
const statuses = fs.openSync("/proc/self/fd/1", "w");
const startUpErrors = fs.openSync("/proc/self/fd/2", "w");
reopen(0, "/dev/null", "r");
reopen(1, "/dev/null", "w");
reopen(2, "/dev/null", "w");
// Made now, as files, so that they write by number to whatever a cell's pipes are.
void process.stdout, process.stderr;
reopen(2, `/proc/self/fd/${startUpErrors}`, "w");

const childProcess = require("child_process");
const inspector = require("inspector");
const Module = require("module");
const net = require("net");
const readline = require("readline");
const util = require("util");
const v8 = require("v8");
const vm = require("vm");

const SHARED = Symbol.for("sandmesh");
const shared = (globalThis[SHARED] = {});
const SHARED_CODE = 'globalThis[Symbol.for("sandmesh")]';
const IMPORT =
  /(?<![\w$.])import(?:(?=\s*\()|\s*(?:([\w$\s,{}*]{1,4000}?)\s*from\s*)?("[^"\n]+"|'[^'\n]+'))/g;
const IMPORTED_NAMES = /^([\w$]+)?\s*,?\s*(?:\*\s*as\s+([\w$]+)|\{([^}]*)\})?$/;
const IS_TYPESCRIPT = process.argv.includes("--typescript");
// Imports stay even if unused, since a later cell may use them.
const ESBUILD_OPTIONS = [
  "--loader=ts",
  "--sourcefile=cell",
  "--log-level=error",
  '--tsconfig-raw={"compilerOptions":{"verbatimModuleSyntax":true}}',
];
const session = new inspector.Session();
session.connect();
const unsettled = new Set();
let interrupt = () => {};
let count = 0;

function post(method, parameters) {
  return new Promise((resolve, reject) =>
    session.post(method, parameters, (error, answer) => (error ? reject(error) : resolve(answer))),
  );
}

function compiles(code) {
  try {
    return Boolean(new vm.Script(`(async () => {${code}\n})`));
  } catch {
    return false;
  }
}

function asCall([statement, names, source]) {
  if (!source) return "(0, __import)";
  const module = `await __import(${source})`;
  const lines = statement.replace(/[^\n]/g, "");
  if (!names) return module + lines;
  const [, main, all, some] = IMPORTED_NAMES.exec(names) || [];
  const picked = [main && `default: ${main}`, some && some.replace(/\s+as\s+/g, ": ")];
  const pattern = `{${picked.filter(Boolean).join(", ").replace(/\s+/g, " ")}}`;
  return `const ${all ? `${all} = ${module}, ` : ""}${pattern} = ${module}${lines}`;
}

// A cell is not a module, so each `import` becomes a call. One in a string or a comment must not.
// Only there can it be replaced by nonsense, with the cell still compiling.
function rewriteImports(code) {
  const matches = [...code.matchAll(IMPORT)];
  const rewritten = (replace) => {
    let next = 0;
    return code.replace(IMPORT, () => replace(matches[next++]));
  };
  const isCode = (match) => !compiles(rewritten((each) => (each === match ? "@" : "") + asCall(each)));
  if (!matches.length || !compiles(rewritten(asCall))) return code;
  return rewritten((match) => (isCode(match) ? asCall(match) : match[0]));
}

// Types are dropped, and not checked.
function withoutTypes(code) {
  const options = { input: code, encoding: "utf8", maxBuffer: Infinity };
  const { error, signal, status, stdout, stderr } = childProcess.spawnSync("esbuild", ESBUILD_OPTIONS, options);
  if (error && error.code === "ENOENT") {
    throw new Error("the sandbox has no esbuild; use the template `interpreter`, or install it");
  }
  if (error || signal) throw error || interrupted();
  if (status) throw Object.assign(new SyntaxError(stderr.trim()), { stack: "" });
  return stdout;
}

// Turns the inspector's handle on a value into `{value}`.
async function localValue({ objectId, value, unserializableValue }) {
  const global = await post("Runtime.evaluate", { expression: "globalThis", objectGroup: "cell" });
  await post("Runtime.callFunctionOn", {
    objectId: global.result.objectId,
    functionDeclaration: `(value) => { ${SHARED_CODE}.value = value }`,
    arguments: [{ objectId, value, unserializableValue }],
  });
  return { value: shared.value };
}

async function evaluate(code) {
  // Node crashes if it collects a cell's promise that can never settle, so the first few are held.
  const promises = [];
  unsettled.add(promises);
  const stopHolding = v8.promiseHooks.onInit((promise) => promises.length < 8 && promises.push(promise));
  shared.begin = () => {
    // A cell that is one pair of braces is an object if it can be, and not a block.
    const source = /^\s*\{[^]*\}\s*$/.test(code) && compiles(`(${code})`) ? `(${code})` : code;
    const expression = `${rewriteImports(source)}\n//# sourceURL=cell-${count}`;
    return post("Runtime.evaluate", { expression, replMode: true, objectGroup: "cell" });
  };
  let answering;
  try {
    answering = vm.runInThisContext(`${SHARED_CODE}.begin()`, { breakOnSigint: true });
  } finally {
    stopHolding();
  }
  const answer = await answering;
  unsettled.delete(promises);
  const { value } = await localValue(answer.result);
  if (answer.exceptionDetails) throw value;
  // A promise is awaited, so that what it prints belongs to its cell.
  return value;
}

function interrupted() {
  return Object.assign(new Error("the cell was interrupted"), { name: "Interrupted", stack: "" });
}

function cut(text, most) {
  return Buffer.from(text).subarray(0, most);
}

function requirePlain(_, value) {
  const container = Array.isArray(value) || (value && value.constructor === Object);
  const scalar = value === null || Number.isFinite(value) || ["string", "boolean"].includes(typeof value);
  if (!container && !scalar) throw new TypeError();
  return value;
}

function valueRecord(value, limits) {
  const text = util.inspect(value, { depth: 4, maxStringLength: null });
  const size = Buffer.byteLength(text);
  const notes = size > limits.text ? [`text/plain was cut from ${size} bytes`] : [];
  const fields = ["text/plain", cut(text, limits.text)];
  if (Array.isArray(value) || (value && value.constructor === Object)) {
    try {
      const json = Buffer.from(JSON.stringify(value, requirePlain));
      if (json.length + limits.text <= limits.result) fields.push("application/json", json);
      else notes.push(`application/json was left out: ${json.length} bytes is too large`);
    } catch {
      // It has a cycle, or something that JSON cannot say.
    }
  }
  return ["value", notes.join("; "), ...fields];
}

function errorFields(thrown, limits) {
  const error = thrown && thrown.code === "ERR_SCRIPT_EXECUTION_INTERRUPTED" ? interrupted() : thrown;
  if (!util.types.isNativeError(error)) return ["Error", cut(util.inspect(error), limits.text), ""];
  const stack = String(error.stack).split("\n");
  const ours = stack.findIndex((line) => /^ +at .*(node:inspector|javascript_kernel)/.test(line));
  const parts = [error.name, error.message, stack.slice(0, ours < 0 ? undefined : ours).join("\n")];
  return parts.map((part) => cut(String(part), limits.text));
}

// Sets or unsets environment variables, and returns what they were.
function setVariables(values) {
  const earlier = {};
  for (const [name, value] of Object.entries(values)) {
    earlier[name] = name in process.env ? process.env[name] : null;
    if (value === null) delete process.env[name];
    else process.env[name] = value;
  }
  return earlier;
}

async function run(path) {
  const cell = JSON.parse(fs.readFileSync(path, "utf8"));
  reopen(1, `${path}.0`, "w");
  reopen(2, `${path}.1`, "w");
  setVariables(cell.changed_env);
  const earlier = setVariables(cell.env);
  const end = ["end", String(++count)];
  const records = [end];
  try {
    const stopped = new Promise((_, reject) => (interrupt = () => reject(interrupted())));
    const code = IS_TYPESCRIPT ? withoutTypes(cell.code) : cell.code;
    const value = await Promise.race([evaluate(code), stopped]);
    if (value !== undefined) records.unshift(valueRecord(value, cell.limits));
  } catch (error) {
    end.push(...errorFields(error, cell.limits));
  }
  shared.value = undefined;
  session.post("Runtime.releaseObjectGroup", { objectGroup: "cell" });
  setVariables(earlier);
  const encode = ([kind, ...fields]) =>
    `${[kind, ...fields.map((field) => Buffer.from(field).toString("base64"))].join("\t")}\n`;
  fs.writeFileSync(`${path}.2`, records.map(encode).join(""));
  return end.length > 2 ? 1 : 0;
}

// Packages are found as for a script in the context's directory.
const script = new Module("cell");
script._compile("module.exports = (name, how) => import(name, how)", `${process.cwd()}/cell.js`);
globalThis.__import = script.exports;
globalThis.require = Module.createRequire(`${process.cwd()}/`);
process.argv.length = 1;

process.on("SIGINT", () => interrupt());
// What a timer or a stray promise throws must not take the context's state with it.
process.on("uncaughtException", (error) => console.error("Uncaught", error));
process.on("unhandledRejection", (error) => console.error("Uncaught (in promise)", error));

readline
  .createInterface({ input: new net.Socket({ fd: requests, writable: false }) })
  .on("line", (request) => {
    const [number, path] = request.split(" ");
    run(path).then(
      (status) => fs.writeSync(statuses, `done-${number} ${status}\n`),
      (error) => (console.error(error), process.exit(1)),
    );
  })
  .on("close", () => process.exit());
fs.writeSync(statuses, "done-0 0\n");
