/** The entry point for Node, which speaks gRPC over HTTP/2. */

import type { ClientOptions } from "./client-options.js";
import { BaseClient } from "./client.js";
import { nodePlatform } from "./node/platform.js";

export * from "./api.js";

/**
 * A client for one project of one Sandmesh deployment.
 *
 * In Node, what is not given comes from `SANDMESH_URL` and `SANDMESH_API_KEY`, or else from the
 * local profile. An idle client does not keep the program alive.
 */
export class Client extends BaseClient {
  constructor(options: ClientOptions = {}) {
    super(nodePlatform, options);
  }
}
