/** Follows builds: their logs, and those that a template's first use starts. */

import type { DescMessage, MessageShape } from "@bufbuild/protobuf";
import { until, type Signal } from "../calls/aborting.js";
import { Call } from "../calls/call.js";
import type { Connection } from "../calls/connection.js";
import { PermissionDeniedError, SandmeshError, UnavailableError } from "../errors.js";
import { TemplateService } from "../gen/sandmesh/v1/templates_pb.js";
import { OPERATION_WAIT_MS } from "../limits.js";
import { addNote, ignoring, TEMPLATE_BUILDING } from "../messages/status.js";
import type { Bytes } from "../records/index.js";

type OnLog = (text: string) => unknown;

/** Yields a build's log, until the build ends. */
export async function* readLog(
  connection: Connection,
  buildId: string,
  options: { offset?: number; follow?: boolean; signal: Signal },
): AsyncGenerator<Bytes, void> {
  const { follow, signal } = options;
  let { offset } = options;
  const resume = () => Call.to(TemplateService.method.readBuildLog, { buildId, offset, follow });
  for await (const { event } of connection.follow(resume, signal)) {
    if (event.case === "end") return;
    if (event.case === "chunk") {
      offset = Number(event.value.offset) + event.value.data.length;
      yield event.value.data as Bytes;
    }
  }
}

/** Passes a build's log on as text, until the build ends. */
export async function followLog(
  connection: Connection,
  buildId: string,
  onLog: OnLog,
  signal: Signal,
): Promise<void> {
  const decoder = new TextDecoder();
  for await (const data of readLog(connection, buildId, { signal })) {
    await until(signal, onLog(decoder.decode(data, { stream: true })));
  }
}

export function noteLog(error: unknown, buildId: string): void {
  addNote(error, `the build's log: sandmesh template logs ${buildId}`);
}

/**
 * Makes a call, and repeats it for as long as a template that it needs is being built.
 *
 * The server ends every build by its deadline, so this ends too. An abort leaves the build
 * running, since others may be waiting for it.
 */
export async function sendWhenBuilt<O extends DescMessage>(
  connection: Connection,
  call: Call<O>,
  onLog: OnLog | undefined,
  signal: Signal,
): Promise<MessageShape<O>> {
  const followed = new Set<string>();
  for (;;) {
    try {
      return await connection.send(call, signal);
    } catch (error) {
      if (!(error instanceof SandmeshError)) throw error;
      const { build_id: buildId, template } = error.metadata;
      const isNew = buildId !== undefined && !followed.has(buildId);
      if (error.reason !== TEMPLATE_BUILDING) {
        if (isNew) noteLog(error, buildId);
        throw error;
      }
      if (onLog && isNew) {
        followed.add(buildId);
        await until(signal, onLog(`Waiting for the template ${template}\n`));
        // The log needs the `templates` scope and the build's worker. The call needs neither.
        await followLog(connection, buildId, onLog, signal).catch(
          ignoring(PermissionDeniedError, UnavailableError),
        );
      }
      call.waitFor(OPERATION_WAIT_MS);
    }
  }
}
