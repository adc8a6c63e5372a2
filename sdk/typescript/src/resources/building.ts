/** Starts a template's build: reads its sources, uploads them, and undoes that on a failure. */

import { within, type Signal } from "../calls/aborting.js";
import { Call } from "../calls/call.js";
import { metadataOf, type Connection } from "../calls/connection.js";
import { InvalidArgumentError } from "../errors.js";
import { contentOf, regroup, toBytes } from "../files/content.js";
import type { Operation } from "../gen/google/longrunning/operations_pb.js";
import { TemplateService } from "../gen/sandmesh/v1/templates_pb.js";
import { BUILD_PIECE_BYTES, CLEAN_UP_MS } from "../limits.js";
import { checked, invalid, type Shape } from "../messages/checks.js";
import { networkPolicy, pick, POLICY, registryLogin, SIZE } from "../messages/parts.js";
import { addNote } from "../messages/status.js";
import { machineOf } from "../platform.js";
import { sendWhenBuilt } from "./build-logs.js";
import type { BuildOptions, DockerfileOptions } from "./build-options.js";

const { method } = TemplateService;

export const DOCKERFILE: Shape<DockerfileOptions> = {
  context: ["string", "blob"],
  dockerfile: "string",
  dockerfilePath: "string",
  buildArgs: "object",
  target: "string",
  secrets: "object",
};
const PROBE = { readyPort: "integer", readyPath: "string", readyTimeoutMs: "amount" } as const;
const AS_GIVEN = {
  image: "string",
  buildArgs: "object",
  target: "string",
  noCache: "boolean",
  extraNames: "list",
  timeoutMs: "amount",
} as const;
const BUILD: Shape<BuildOptions> = {
  ...DOCKERFILE,
  ...AS_GIVEN,
  ...POLICY,
  ...SIZE,
  ...PROBE,
  archive: ["string", "blob"],
  sandbox: "string",
  login: "object",
  logins: "object",
  start: ["string", "list", "boolean"],
  readyCommand: ["string", "list"],
  onLog: "function",
};

/** Has the server check a Dockerfile. Of the secrets, only the ids are sent. */
export async function checkDockerfile(connection: Connection, options: DockerfileOptions) {
  const { buildArgs, target, secrets = {}, signal } = options;
  const dockerfile = readDockerfile(connection, options)?.text;
  const values = { dockerfile, buildArgs, target, secretIds: Object.keys(secrets) };
  await connection.call(method.checkDockerfile, values, signal);
}

export async function beginBuild(
  connection: Connection,
  name: string,
  options: BuildOptions,
): Promise<Operation> {
  const { image, archive, sandbox, context, onLog, signal } = checked(options, BUILD);
  const sources = [
    image,
    archive,
    sandbox,
    options.dockerfile ?? options.dockerfilePath ?? context,
  ];
  if (sources.filter((source) => source !== undefined).length !== 1) {
    const message = "give one source: image, archive, sandbox, or a context or dockerfile";
    throw new InvalidArgumentError(message);
  }
  const dockerfile = readDockerfile(connection, options);
  const logins = { ...options.logins, ...(options.login && { "": options.login }) };
  const values = {
    name,
    ...pick(options, AS_GIVEN),
    dockerfile: dockerfile?.text,
    dockerignore: dockerfile?.ignore,
    sandboxId: sandbox,
    registryLogins: Object.entries(logins).map(([registry, login]) => ({
      registry,
      ...registryLogin(login),
    })),
    networkPolicy: networkPolicy(options),
    resources: pick(options, SIZE),
    start: startCommand(options),
    secrets: Object.entries(options.secrets ?? {}).map(([id, value]) => ({
      id,
      value: toBytes(`secrets.${id}`, value),
    })),
  };
  const begin = async (upload: object) => {
    const call = Call.to(method.buildTemplate, { ...values, ...upload });
    try {
      return await sendWhenBuilt(connection, call, onLog, signal);
    } catch (error) {
      if (call.sent && signal?.aborted) {
        // The request id is the same, so this only asks what the first attempt began.
        await cancelBuild(connection, (soon) => connection.send(call, soon), error);
      }
      throw error;
    }
  };
  if (archive !== undefined) {
    const source = { field: "archive", from: archive };
    return uploading(connection, source, signal, (id) => begin({ archiveUploadId: id }));
  }
  if (context === undefined) return begin({});
  // First, since a context may take minutes to upload.
  await checkDockerfile(connection, options);
  const source = { field: "context", from: context, ignore: dockerfile?.ignore };
  return uploading(connection, source, signal, (id) => begin({ contextUploadId: id }));
}

/** Cancels the build of an operation, because of `cause`. */
export async function cancelBuild(
  connection: Connection,
  operation: (signal: AbortSignal) => Operation | Promise<Operation>,
  cause: unknown,
): Promise<void> {
  await within(CLEAN_UP_MS, async (signal) => {
    const { buildId } = metadataOf(await operation(signal));
    await connection.call(method.cancelBuild, { buildId }, signal);
  }).catch((error: unknown) => addNote(cause, `the build may go on: ${String(error)}`));
}

function readDockerfile({ platform }: Connection, options: DockerfileOptions) {
  const { dockerfile, dockerfilePath, context } = options;
  if (dockerfile !== undefined) {
    if (dockerfilePath !== undefined) throw invalid("dockerfile", "give it or dockerfilePath");
    if (/\s/.test(dockerfile.trim())) return { text: dockerfile, ignore: undefined };
    throw invalid("dockerfile", "it is a Dockerfile's text; to name a file, pass dockerfilePath");
  }
  if (dockerfilePath === undefined && context === undefined) return undefined;
  if (dockerfilePath === undefined && typeof context !== "string") {
    throw invalid("dockerfile", "a context that is a Blob needs one");
  }
  const machine = machineOf(platform, "reading a Dockerfile", "pass its text as dockerfile");
  const read = machine.readDockerfile(dockerfilePath, typeof context === "string" ? context : "");
  return context === undefined ? { text: read.text, ignore: undefined } : read;
}

function startCommand(options: BuildOptions): object | undefined {
  const argv = (command: BuildOptions["start"]) =>
    typeof command === "string" ? ["/bin/sh", "-c", command] : command === true ? [] : command;
  const { start = false, readyCommand } = options;
  const probe = pick(options, PROBE);
  if (start !== false) return { argv: argv(start), readyArgv: argv(readyCommand), ...probe };
  if (probe || readyCommand) throw invalid("start", "a readiness probe needs a start command");
  return undefined;
}

/** Uploads a source, and calls `use` with the upload's id. Deletes the upload if either fails. */
async function uploading<T>(
  connection: Connection,
  { field, from, ignore }: { field: string; from: string | Blob; ignore?: string },
  signal: Signal,
  use: (uploadId: string) => Promise<T>,
): Promise<T> {
  const machine = () =>
    machineOf(connection.platform, `a path as ${field}`, "pass a tar as a Blob");
  const content =
    typeof from === "string"
      ? await machine().pack(from, field, ignore, signal)
      : contentOf(field, from);
  if (!content.size) throw invalid(field, "it is empty, or is a pipe");
  const upload = await connection.call(method.createUpload, { sizeBytes: content.size }, signal);
  const uploadId = upload.id;
  try {
    let offset = 0;
    for await (const data of regroup(content.pieces(), BUILD_PIECE_BYTES)) {
      await connection.call(method.writeUpload, { uploadId, offset, data }, signal);
      offset += data.length;
    }
    return await use(uploadId);
  } catch (error) {
    const remove = (soon: AbortSignal) => connection.call(method.deleteUpload, { uploadId }, soon);
    // If this fails too, the server drops the upload in an hour.
    await within(CLEAN_UP_MS, remove).catch(() => undefined);
    throw error;
  }
}
