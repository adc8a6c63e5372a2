/** The entry point for browsers, which speak gRPC-Web through `fetch`. */

import { browserPlatform } from "./browser/platform.js";
import type { ClientOptions } from "./client-options.js";
import { BaseClient } from "./client.js";

export * from "./api.js";

/** A client for one project of one Sandmesh deployment; by default, the page's own origin. */
export class Client extends BaseClient {
  constructor(options: ClientOptions = {}) {
    super(browserPlatform, options);
  }
}
