import { Box, Plus, SearchX } from "lucide-react";
import {
  type Client,
  InvalidArgumentError,
  type LabelFilter,
  NotFoundError,
  type Page as Listed,
  type Sandbox,
  type SandboxInfo,
  type State,
} from "sandmesh";
import { Link } from "wouter";

import { useAddress, withQuery } from "../components/address";
import { DialogButton } from "../components/Dialog";
import { SearchBox, Segments } from "../components/fields";
import { Card, Empty, Page } from "../components/layout";
import { Loaded } from "../components/Loaded";
import { Pager, usePage } from "../components/paging";
import { type Column, Table } from "../components/Table";
import { Ago, Chips, labelTexts } from "../components/values";
import { useRead } from "../server/context";
import { useRefusal } from "../server/permissions";
import { sentence } from "../text/format";
import { shorten, visible } from "../text/visible";
import { CreateSandbox } from "./CreateSandbox";
import { LabelSearch, NameCell, StateBadge, sizeOf, useLabelFilter } from "./parts";

const STATES: State[] = ["running", "pending", "paused", "suspended", "failed"];
const CHOICES = [
  { value: "", name: "All" },
  ...STATES.map((value) => ({ value, name: sentence(value) })),
];
// Events keep the list current. A change of labels or alias has none.
const POLL_MS = 60_000;

const COLUMNS: Column<SandboxInfo>[] = [
  {
    name: "Sandbox",
    kind: "main",
    cell: (info) => <NameCell href={`/sandboxes/${info.id}`} alias={info.alias} id={info.id} />,
  },
  { name: "State", plain: true, cell: (info) => <StateBadge state={info.state} /> },
  {
    name: "Labels",
    kind: "wrap",
    plain: true,
    cell: (info) => (
      <Chips
        texts={labelTexts(info.labels)}
        most={3}
        linkTo={(label) => withQuery("/sandboxes", { label })}
      />
    ),
  },
  {
    name: "Template",
    plain: true,
    cell: (info) => visible(shorten(info.template.split("/").at(-1) ?? "", 20)),
  },
  {
    name: "Size",
    plain: true,
    cell: (info) => <span className="muted">{sizeOf(info.resources)}</span>,
  },
  {
    name: "Created",
    plain: true,
    cell: (info) => (
      <span className="muted">
        <Ago time={info.createTime} />
      </span>
    ),
  },
];

/** Finds the sandbox with an alias or id, if it also passes the other filters. */
async function find(
  client: Client,
  name: string,
  filter: { labels: LabelFilter; state?: State },
  signal: AbortSignal,
): Promise<Listed<Sandbox>> {
  try {
    const box = await client.get(name, { signal });
    const hasLabels = Object.entries(filter.labels).every(
      ([key, value]) =>
        Object.hasOwn(box.labels, key) && (value === null || box.labels[key] === value),
    );
    return { items: hasLabels && (filter.state ?? box.info.state) === box.info.state ? [box] : [] };
  } catch (error) {
    if (error instanceof NotFoundError || error instanceof InvalidArgumentError)
      return { items: [] };
    throw error;
  }
}

export function Sandboxes() {
  const address = useAddress();
  const name = address.get("name");
  const filter = {
    labels: useLabelFilter(),
    state: STATES.find((each) => each === address.get("state")),
  };
  const page = usePage();
  const query = useRead(
    ["sandboxes", name, filter, page],
    (client, signal) =>
      name
        ? find(client, name, filter, signal)
        : client.page({ ...filter, ...page, newestFirst: true, signal }),
    { pollMs: POLL_MS },
  );
  const create = (
    <DialogButton
      look="primary"
      icon={Plus}
      refusal={useRefusal("write")}
      dialog={<CreateSandbox />}
    >
      New sandbox
    </DialogButton>
  );
  const empty =
    name || filter.state || address.get("label") || page.pageToken ? (
      <Empty
        icon={SearchX}
        title="No sandbox matches"
        action={
          <Link className="button" href="/sandboxes">
            Show all
          </Link>
        }
      >
        An alias, id or label must match exactly. Deleted sandboxes are under Reports.
      </Empty>
    ) : (
      <Empty icon={Box} title="No sandboxes yet" action={create}>
        Those that your agents create appear here at once. Make one here, or run{" "}
        <code>sandmesh create</code>.
      </Empty>
    );
  return (
    <Page
      title="Sandboxes"
      about="The project’s sandboxes as they are now, newest first."
      actions={create}
    >
      <div className="row">
        <SearchBox
          label="Alias or id"
          value={name}
          onSearch={(text) => address.set({ name: text })}
        />
        <LabelSearch />
        <Segments
          label="State"
          value={filter.state ?? ""}
          options={CHOICES}
          onChange={(state) => address.set({ state })}
        />
      </div>
      <Card>
        <Loaded query={query}>
          {({ items, nextPageToken }) => (
            <>
              <Table
                label="Sandboxes"
                rows={items.map((box) => box.info)}
                columns={COLUMNS}
                keyOf={(info) => info.id}
                empty={empty}
              />
              <Pager next={nextPageToken} />
            </>
          )}
        </Loaded>
      </Card>
    </Page>
  );
}
