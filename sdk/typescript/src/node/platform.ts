/** The client's settings and means in Node. */

import type { ClientOptions } from "../client-options.js";
import { invalid } from "../messages/checks.js";
import type { Platform } from "../platform.js";
import { pack, readDockerfile } from "./build-inputs.js";
import { GrpcChannel } from "./channel.js";
import { download, upload } from "./copying/copying.js";
import { connect } from "./ports/connection.js";
import { forward } from "./ports/forward.js";
import { resolveSettings } from "./settings.js";
import { sha256, uploadResumably } from "./uploads.js";

export function nodePlatform(options: ClientOptions): Platform {
  if (options.fetch) throw invalid("fetch", "it is for browsers; Node speaks gRPC");
  const { roots, ...settings } = resolveSettings(options, process.env);
  return {
    ...settings,
    keyAdvice:
      "start a local stack with `sudo sandmesh up`, or set SANDMESH_URL and SANDMESH_API_KEY",
    channel: (endpoint) => new GrpcChannel(endpoint, roots),
    sha256,
    upload: uploadResumably,
    machine: { upload, download, connect, forward, readDockerfile, pack },
  };
}
