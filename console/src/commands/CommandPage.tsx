import { CircleStop, SquareTerminal } from "lucide-react";
import type { Process } from "sandmesh";
import { Link } from "wouter";

import { DialogButton, FormDialog } from "../components/Dialog";
import { BackLink, Card } from "../components/layout";
import { Loaded } from "../components/Loaded";
import { Notice, messageOf } from "../components/Notice";
import { Code, Moment } from "../components/values";
import { Decisions } from "../network/Decisions";
import { outputOf } from "../output/follow";
import { DownloadLog, LiveOutput } from "../output/LiveOutput";
import { TAIL_BYTES } from "../output/tail";
import type { SandboxProps } from "../sandboxes/parts";
import { useRead } from "../server/context";
import { useRefusal } from "../server/permissions";
import { commandLine } from "../text/format";
import { shorten, visibleLines } from "../text/visible";
import { OutcomeBadge, runTime } from "./parts";

const MAX_COMMAND_CHARACTERS = 20_000;
// For those who may not read the output, whose end would bring the outcome.
const POLL_MS = 10_000;

export function useProcess(
  { box }: SandboxProps,
  processId: string,
  pollMs: number | false = false,
) {
  return useRead(
    ["process", box.id, processId],
    (_, signal) => box.process(processId, { signal }),
    { pollMs, once: !pollMs },
  );
}

export function Kill({
  process,
  action,
  isParked,
}: {
  process: Process;
  action: string;
  isParked: boolean;
}) {
  return (
    <FormDialog
      title={`${action} this ${process.info.terminal ? "terminal" : "command"}?`}
      action={action}
      destroys
      onSubmit={() => process.kill()}
    >
      <p>
        It ends at once, with everything that it started.{isParked && " This wakes the sandbox."}
      </p>
    </FormDialog>
  );
}

export function CommandPage({ processId, ...props }: SandboxProps & { processId: string }) {
  const { box, info } = props;
  const refusal = useRefusal("exec");
  const query = useProcess(props, processId, !!refusal && info.state === "running" && POLL_MS);
  return (
    <>
      <BackLink href={`/sandboxes/${box.id}/commands`} name="All commands" />
      <Loaded query={query}>
        {(process) => {
          const { argv, outcome, startTime, cwd, user, terminal, outputSize } = process.info;
          const log = outputOf(process);
          const heading = (
            <div className="row muted">
              <OutcomeBadge outcome={outcome} />
              <Moment time={startTime} />
              {outcome && <span>took {runTime(process.info)}</span>}
              {user && (
                <span>
                  as <Code>{user}</Code>
                </span>
              )}
              {cwd && (
                <span>
                  in <Code>{cwd}</Code>
                </span>
              )}
            </div>
          );
          const actions = !refusal && (
            <>
              {terminal && !outcome && (
                <Link
                  className="button"
                  href={`/sandboxes/${box.id}/terminal?process=${process.id}`}
                >
                  <SquareTerminal />
                  Open its terminal
                </Link>
              )}
              <DownloadLog name={`${process.id}.log`} log={log} />
              {!outcome && (
                <DialogButton
                  look="danger"
                  icon={CircleStop}
                  dialog={
                    <Kill process={process} action="Kill" isParked={info.state !== "running"} />
                  }
                >
                  Kill
                </DialogButton>
              )}
            </>
          );
          return (
            <>
              {outcome?.message && <Notice tone="warn">{messageOf(outcome)}</Notice>}
              <Card heading={heading} actions={actions}>
                <pre className="command-line" role="region" aria-label="Command line" tabIndex={0}>
                  {visibleLines(shorten(commandLine(argv), MAX_COMMAND_CHARACTERS))}
                </pre>
                {refusal ? (
                  <Notice tone="plain" title="You cannot read its output">
                    {refusal}
                  </Notice>
                ) : (
                  <LiveOutput
                    label="Output"
                    log={log}
                    offset={Math.max(0, outputSize - TAIL_BYTES)}
                    onEnd={() => void query.refetch()}
                  />
                )}
              </Card>
              {!!outcome?.denials.length && (
                <Card title="Denied while it ran">
                  <Decisions entries={outcome.denials} sandbox={props} />
                </Card>
              )}
            </>
          );
        }}
      </Loaded>
    </>
  );
}
