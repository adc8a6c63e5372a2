/**
 * The records that calls return: plain objects, with the API's field names in camelCase.
 *
 * An enum is its name in lower case, without its prefix. A duration is in milliseconds, and its
 * name ends in `Ms`. What the server left unset is absent.
 */

export type * from "./accounts.js";
export type * from "./files.js";
export type * from "./network.js";
export type * from "./processes.js";
export type * from "./reports.js";
export type * from "./sandboxes.js";
export type * from "./templates.js";
export type * from "./workers.js";
