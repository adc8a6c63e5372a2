import { Download, Trash2 } from "lucide-react";
import type { ReportedCommand, SandboxReport } from "sandmesh";
import { Link, useLocation } from "wouter";

import { CommandSummary, OutcomeBadge, runTime } from "../commands/parts";
import { Button } from "../components/Button";
import { DialogButton, FormDialog } from "../components/Dialog";
import { download } from "../components/download";
import { Card, Figures, Page } from "../components/layout";
import { Loaded } from "../components/Loaded";
import { Notice } from "../components/Notice";
import type { Column } from "../components/Table";
import { PagedTable } from "../components/pagedTables";
import { Ago, Chips, Code, Moment, labelTexts } from "../components/values";
import { Decisions } from "../network/Decisions";
import { StateBadge, nameOf } from "../sandboxes/parts";
import { useChange, useRead, useServer } from "../server/context";
import { useRefusal } from "../server/permissions";
import { count } from "../text/format";
import { visible } from "../text/visible";
import { usageFigures } from "./Reports";

const COLUMNS: Column<ReportedCommand>[] = [
  { name: "Started", plain: true, cell: ({ startTime }) => <Moment time={startTime} /> },
  { name: "Command", kind: "main", cell: (command) => <CommandSummary command={command} /> },
  { name: "Result", plain: true, cell: ({ outcome }) => <OutcomeBadge outcome={outcome} /> },
  { name: "Took", kind: "number", cell: runTime },
];

function Actions({ report }: { report: SandboxReport }) {
  const { client } = useServer();
  const [, navigate] = useLocation();
  const change = useChange("reports");
  const refusal = useRefusal("write");
  const id = report.sandboxId;
  async function remove() {
    await change(client.reports.delete(id));
    return () => navigate("/reports");
  }
  const removal = (
    <FormDialog title="Delete this report?" action="Delete" destroys onSubmit={remove}>
      <p>
        It is the last record of what the sandbox did. Its usage also leaves the project’s totals.
      </p>
    </FormDialog>
  );
  return (
    <>
      <Button
        icon={Download}
        onClick={() => download(`${id}.json`, [JSON.stringify(report, null, 2)])}
      >
        Download
      </Button>
      {report.deleteTime ? (
        <DialogButton look="danger" icon={Trash2} refusal={refusal} dialog={removal}>
          Delete
        </DialogButton>
      ) : (
        <Link className="button" href={`/sandboxes/${id}`}>
          Open the sandbox
        </Link>
      )}
    </>
  );
}

function Dropped({ amount, noun }: { amount: number; noun: string }) {
  return (
    amount > 0 && (
      <p className="card-foot muted small">The report has dropped {count(amount, noun)}.</p>
    )
  );
}

function Content({ report }: { report: SandboxReport }) {
  return (
    <>
      <Chips texts={labelTexts(report.labels)} />
      {report.gaps.length > 0 && (
        <Notice tone="warn" title="This report is not complete">
          {report.gaps.map(visible).join("\n")}
        </Notice>
      )}
      <Figures of={usageFigures(report.usage)} />
      <Card title="Commands">
        <PagedTable
          label="Commands"
          rows={report.commands.toReversed()}
          columns={COLUMNS}
          keyOf={({ id }) => id}
          empty={<p className="card-body muted">It has no commands.</p>}
        />
        <Dropped amount={report.commandsDropped} noun="earlier command" />
      </Card>
      <Card title="Network">
        <Decisions
          entries={report.network}
          empty={<p className="card-body muted">It has no network decisions.</p>}
        />
        <Dropped amount={report.networkDropped} noun="earlier decision" />
      </Card>
    </>
  );
}

export function Report({ id }: { id: string }) {
  const query = useRead(["report", id], (client, signal) => client.reports.get(id, { signal }));
  const report = query.data;
  const about = report && (
    <>
      <Code>{report.sandboxId}</Code> · {visible(report.template)} · created{" "}
      <Ago time={report.createTime} />
      {report.expireTime && (
        <>
          {" "}
          · this report expires <Ago time={report.expireTime} />
        </>
      )}
    </>
  );
  return (
    <Page
      title={`Report of ${nameOf({ alias: report?.alias ?? "", id })}`}
      back={{ href: "/reports", name: "Reports" }}
      badge={report && <StateBadge state={report.state} />}
      about={about}
      actions={report && <Actions report={report} />}
    >
      <Loaded query={query}>{(found) => <Content report={found} />}</Loaded>
    </Page>
  );
}
