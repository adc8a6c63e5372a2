/** Uploads through the API's HTTP routes, since a browser cannot stream a gRPC request. */

import { createRegistry, fromJsonString, toJson } from "@bufbuild/protobuf";
import type { DescMessage } from "@bufbuild/protobuf";
import { until, type Signal } from "../calls/aborting.js";
import type { Session } from "../calls/session.js";
import { present } from "../calls/transport.js";
import { InvalidArgumentError } from "../errors.js";
import type { Content } from "../files/content.js";
import { file_google_rpc_error_details } from "../gen/google/rpc/error_details_pb.js";
import { StatusSchema } from "../gen/google/rpc/status_pb.js";
import { FileService, WriteEventSchema, type WriteResult } from "../gen/sandmesh/v1/files_pb.js";
import { errorFromStatus, noAnswer } from "../messages/status.js";
import type { WriteCall } from "../platform.js";
import { authorization } from "./channel.js";

const registry = createRegistry(file_google_rpc_error_details);

/** Sends the content as one `PUT`. After a cut it starts again, with the same request id. */
export async function put(
  send: typeof fetch,
  session: Session,
  call: WriteCall,
  content: Content,
  signal: Signal,
): Promise<WriteResult> {
  const digest = session.connection.platform.sha256();
  const parts: Blob[] = [];
  const pieces = content.pieces();
  try {
    for (let step; !(step = await until(signal, pieces.next())).done;) {
      digest.update(step.value);
      // As Blobs, which the browser may keep on disk.
      if (!content.blob) parts.push(new Blob([step.value]));
    }
  } finally {
    pieces.return().catch(() => undefined);
  }
  const body = content.blob ?? new Blob(parts);
  const fields = toJson(call.method.input, call.request) as Record<string, string>;
  const query = new URLSearchParams({ ...fields, size: String(body.size), sha256: digest.hex() });
  const route = call.method.name === FileService.method.writeFile.name ? "content" : "archive";

  const transport = await session.open(signal);
  return transport.retrying(session, signal, async (attempt) => {
    const sessionId = encodeURIComponent(attempt.sessionId ?? "");
    const url = `${transport.url}/v1/sessions/${sessionId}/files/${route}?${query}`;
    const headers = authorization(present(call, attempt));
    const { signal } = attempt.scope;
    const response = await send(url, { method: "PUT", headers, body, signal, redirect: "error" });
    const text = await response.text().catch(() => "");
    const status = response.ok ? undefined : parse(StatusSchema, text);
    if (status?.code) throw errorFromStatus(status);
    const { event } = (response.ok && parse(WriteEventSchema, text)) || {};
    if (event?.case === "result") return event.value;
    if (event?.case === "error") throw errorFromStatus(event.value);
    if (response.status === 413) {
      const message = `a proxy before ${transport.url} refuses an upload of this size (HTTP 413)`;
      throw new InvalidArgumentError(message, { reason: "LIMIT_EXCEEDED" });
    }
    throw noAnswer(transport.url, `the upload was cut (HTTP ${response.status})`);
  });
}

/** Returns the message, or nothing if the answer was cut or is a proxy's own page. */
function parse<D extends DescMessage>(schema: D, text: string) {
  try {
    return fromJsonString(schema, text, { registry, ignoreUnknownFields: true });
  } catch {
    return undefined;
  }
}
