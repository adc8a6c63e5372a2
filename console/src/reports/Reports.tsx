import { FileText } from "lucide-react";
import type { CumulativeUsage, SandboxReport } from "sandmesh";

import { useAddress, withQuery } from "../components/address";
import { Segments } from "../components/fields";
import { Card, Empty, Page } from "../components/layout";
import { Loaded } from "../components/Loaded";
import { usePage } from "../components/paging";
import type { Column } from "../components/Table";
import { TablePage } from "../components/pagedTables";
import { Ago, Chips, labelTexts } from "../components/values";
import { LabelSearch, NameCell, StateBadge, useLabelFilter } from "../sandboxes/parts";
import { useRead } from "../server/context";
import { bytes, duration } from "../text/format";

const VIEWS = [
  { value: "", name: "Deleted" },
  { value: "all", name: "All" },
];

export function usageFigures(usage: CumulativeUsage) {
  return {
    Commands: usage.commands.toLocaleString("en"),
    "Ran for": duration(usage.runningSeconds),
    "CPU time": duration(usage.cpuSeconds),
    "Peak memory": bytes(usage.peakMemoryBytes),
  };
}

const COLUMNS: Column<SandboxReport>[] = [
  {
    name: "Sandbox",
    kind: "main",
    cell: ({ sandboxId, alias }) => (
      <NameCell href={`/reports/${sandboxId}`} alias={alias} id={sandboxId} />
    ),
  },
  {
    name: "Labels",
    kind: "wrap",
    plain: true,
    cell: ({ labels }) => (
      <Chips
        texts={labelTexts(labels)}
        most={3}
        linkTo={(label) => withQuery("/reports", { label })}
      />
    ),
  },
  ...(["Commands", "Ran for", "CPU time"] as const).map((name): Column<SandboxReport> => ({
    name,
    kind: "number",
    cell: ({ usage }) => usageFigures(usage)[name],
  })),
  {
    name: "Deleted",
    cell: ({ deleteTime, state }) =>
      deleteTime ? <Ago time={deleteTime} /> : <StateBadge state={state} />,
  },
];

export function Reports() {
  const address = useAddress();
  const filter = {
    labels: useLabelFilter(),
    deletedOnly: address.get("show") !== "all",
    ...usePage(),
  };
  const query = useRead(["reports", filter], (client, signal) =>
    client.reports.page({ ...filter, newestFirst: true, signal }),
  );
  const empty = (
    <Empty icon={FileText} title={address.get("label") ? "No report matches" : "No reports yet"}>
      A deleted sandbox’s report is kept for some days, by default seven.
    </Empty>
  );
  return (
    <Page
      title="Reports"
      about="What each sandbox ran, reached and used, also after it is deleted."
    >
      <div className="row">
        <LabelSearch />
        <Segments
          label="Sandboxes shown"
          value={filter.deletedOnly ? "" : "all"}
          options={VIEWS}
          onChange={(show) => address.set({ show })}
        />
      </div>
      <Card>
        <Loaded query={query}>
          {(page) => (
            <TablePage
              label="Reports"
              page={page}
              columns={COLUMNS}
              keyOf={({ sandboxId }) => sandboxId}
              empty={empty}
            />
          )}
        </Loaded>
      </Card>
    </Page>
  );
}
