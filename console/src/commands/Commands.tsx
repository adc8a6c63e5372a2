import { ChevronRight, Play, SquareChevronRight } from "lucide-react";
import type { ProcessInfo } from "sandmesh";
import { Link, useLocation } from "wouter";

import { Button } from "../components/Button";
import { Card, Empty } from "../components/layout";
import { Loaded } from "../components/Loaded";
import { Notice } from "../components/Notice";
import { Pager, usePage } from "../components/paging";
import { type Column, Table } from "../components/Table";
import { useSubmit } from "../components/useSubmit";
import { Badge, Moment } from "../components/values";
import type { SandboxProps } from "../sandboxes/parts";
import { useRead } from "../server/context";
import { useRefusal } from "../server/permissions";
import { bytes, count } from "../text/format";
import { CommandSummary, OutcomeBadge, runTime } from "./parts";

const POLL_MS = 3000;
const RECENT = 6;

function CommandLink({ process }: { process: ProcessInfo }) {
  return (
    <Link href={`/sandboxes/${process.sandboxId}/commands/${process.id}`}>
      <CommandSummary command={process} />
    </Link>
  );
}

function Result({ process: { outcome } }: { process: ProcessInfo }) {
  const denials = outcome?.denials.length;
  return (
    <div className="named">
      <OutcomeBadge outcome={outcome} />
      {!!denials && <Badge tone="warn">{count(denials, "denial")}</Badge>}
    </div>
  );
}

const COLUMNS: Column<ProcessInfo>[] = [
  { name: "Started", plain: true, cell: (process) => <Moment time={process.startTime} /> },
  { name: "Command", kind: "main", cell: (process) => <CommandLink process={process} /> },
  { name: "Result", plain: true, cell: (process) => <Result process={process} /> },
  { name: "Took", kind: "number", cell: runTime },
  { name: "Output", kind: "number", cell: (process) => bytes(process.outputSize) },
];

const NONE = (
  <Empty icon={SquareChevronRight} title="No commands yet">
    Each command, cell and shell call appears here, whoever starts it.
  </Empty>
);

function useProcesses({ box, info }: SandboxProps, page: { pageSize: number; pageToken?: string }) {
  return useRead(
    ["sandbox", box.id, "processes", page],
    (_, signal) => box.processesPage({ ...page, newestFirst: true, signal }),
    { pollMs: info.state === "running" && POLL_MS },
  );
}

function RunCommand({ box, info }: SandboxProps) {
  const [, navigate] = useLocation();
  const refusal = useRefusal("exec");
  const { submit, busy, error } = useSubmit(async (values, form) => {
    const process = await box.start(values.text("command"), { stdin: false });
    if (form.isConnected) navigate(`/sandboxes/${box.id}/commands/${process.id}`);
  });
  const isParked = info.state === "paused" || info.state === "suspended";
  return (
    <form className="stack" onSubmit={submit}>
      <div className="row">
        <div className="search">
          <ChevronRight />
          <input
            className="input mono"
            name="command"
            aria-label="Command"
            placeholder={refusal ?? "Run a shell command"}
            disabled={!!refusal}
            required
            autoComplete="off"
            autoCapitalize="off"
            spellCheck={false}
          />
        </div>
        <Button type="submit" look="primary" icon={Play} busy={busy} refusal={refusal}>
          {isParked ? "Wake and run" : "Run"}
        </Button>
      </div>
      {error && <Notice tone="bad">{error}</Notice>}
    </form>
  );
}

export function Commands(props: SandboxProps) {
  const query = useProcesses(props, usePage());
  return (
    <>
      <RunCommand {...props} />
      <Card>
        <Loaded query={query}>
          {({ items, nextPageToken }) => (
            <>
              <Table
                label="Commands"
                rows={items.map(({ info }) => info)}
                columns={COLUMNS}
                keyOf={({ id }) => id}
                empty={NONE}
              />
              <Pager next={nextPageToken} />
            </>
          )}
        </Loaded>
      </Card>
    </>
  );
}

export function RecentCommands(props: SandboxProps) {
  const query = useProcesses(props, { pageSize: RECENT });
  const all = (
    <Link className="button quiet" href={`/sandboxes/${props.box.id}/commands`}>
      See all
    </Link>
  );
  return (
    <Card title="Recent commands" actions={all}>
      <Loaded query={query}>
        {({ items }) =>
          items.length ? (
            <ul className="list">
              {items.map(({ info }) => (
                <li key={info.id}>
                  <CommandLink process={info} />
                  <Result process={info} />
                </li>
              ))}
            </ul>
          ) : (
            NONE
          )
        }
      </Loaded>
    </Card>
  );
}
