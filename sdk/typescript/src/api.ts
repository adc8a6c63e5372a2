/** All that the package exports on every platform. Each entry point adds its own `Client`. */

export * from "./errors.js";

export type * from "./client-options.js";
export type * from "./commands/options.js";
export type * from "./files/options.js";
export type * from "./options.js";
export type * from "./records/index.js";
export type * from "./resources/accounts.js";
export type * from "./resources/build-options.js";
export type * from "./resources/catalog.js";
export type * from "./resources/fleet.js";
export type * from "./resources/reports.js";
export type * from "./resources/templates.js";
export type * from "./sandbox/options.js";
export type * from "./sandbox/ports.js";

export type { Stream } from "./calls/stream.js";
export type { LoginOptions } from "./client.js";
export type { Contexts } from "./commands/contexts.js";
export type { Process } from "./commands/process.js";
export type { Shell } from "./commands/shell.js";
export type { Files } from "./files/files.js";
export type { AttachedSandbox } from "./sandbox/attached.js";
export type { Sandbox } from "./sandbox/sandbox.js";
