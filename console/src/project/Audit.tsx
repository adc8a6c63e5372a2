import { RefreshCw, ScrollText, User } from "lucide-react";
import type { AuditEntry, AuditFilter, Client, Page as Listed, PageOptions } from "sandmesh";
import { Link } from "wouter";

import { useAddress, withQuery } from "../components/address";
import { Button } from "../components/Button";
import { CheckField, SearchBox } from "../components/fields";
import { Card, Empty, Page } from "../components/layout";
import { Loaded } from "../components/Loaded";
import { PAGE_SIZE, usePage } from "../components/paging";
import type { Column } from "../components/Table";
import { TablePage } from "../components/pagedTables";
import { Badge, Moment } from "../components/values";
import { useRead } from "../server/context";
import { Needs, useRefusal } from "../server/permissions";
import { shorten, visible } from "../text/visible";

// A page without its reads can be short or empty, so up to this many are joined.
const MAX_PAGES_JOINED = 10;
const MAX_NAMES = 500;

async function readEntries(
  client: Client,
  options: AuditFilter & PageOptions,
): Promise<Listed<AuditEntry>> {
  const items: AuditEntry[] = [];
  let { pageToken } = options;
  for (let pages = 0; pages < MAX_PAGES_JOINED && items.length < PAGE_SIZE / 2; pages++) {
    const page = await client.audit.page({ ...options, pageToken });
    items.push(...page.items);
    if (!(pageToken = page.nextPageToken)) break;
  }
  return { items, nextPageToken: pageToken };
}

/** The names of the project's users and keys, by id. */
async function readNames(client: Client, signal: AbortSignal): Promise<Map<string, string>> {
  const page = { pageSize: MAX_NAMES, signal };
  const [users, keys] = await Promise.all([
    client.users.page(page),
    client.keys.page({ ...page, showRevoked: true }),
  ]);
  return new Map([
    ...users.items.map(({ id, username }) => [id, username] as const),
    ...keys.items.map(({ id, displayName }) => [id, `Key: ${displayName || id}`] as const),
  ]);
}

function Call({ entry: { method, resources, requestId } }: { entry: AuditEntry }) {
  const touched = Object.entries(resources)
    .sort()
    .map(([field, value]) => (field.endsWith("_id") ? value : `${field}=${value}`));
  return (
    <>
      <strong title={visible(`${method}, request ${requestId}`)}>
        {visible(method.split("/").at(-1) ?? "")}
      </strong>
      <div className="identifier">{visible(touched.join(" · "))}</div>
    </>
  );
}

function Entries() {
  const address = useAddress();
  const isOperator = !useRefusal("operator");
  const filter = {
    sandboxId: address.get("sandbox"),
    subject: address.get("who"),
    hideReads: !address.get("reads"),
    allProjects: isOperator && !!address.get("all"),
    ...usePage(),
  };
  const query = useRead(["audit", filter], (client, signal) =>
    readEntries(client, { ...filter, newestFirst: true, signal }),
  );
  const names = useRead(["names"], readNames, { once: true }).data;
  const who = ({ subject, projectId }: AuditEntry) => (
    <div>
      {subject ? (
        <Link href={withQuery("/audit", { who: subject })}>
          {visible(shorten(names?.get(subject) ?? subject, 32))}
        </Link>
      ) : (
        "Nobody"
      )}
      {filter.allProjects && <div className="identifier">{projectId}</div>}
    </div>
  );
  const columns: Column<AuditEntry>[] = [
    { name: "Time", plain: true, cell: ({ time }) => <Moment time={time} /> },
    { name: "Who", plain: true, cell: who },
    { name: "Call", kind: "main", cell: (entry) => <Call entry={entry} /> },
    {
      name: "From",
      plain: true,
      cell: (entry) => <code className="muted">{visible(entry.address)}</code>,
    },
    {
      name: "Outcome",
      plain: true,
      cell: ({ outcome }) => (
        <Badge tone={outcome === "OK" ? "good" : outcome === "CANCELLED" ? "plain" : "bad"}>
          {visible(outcome)}
        </Badge>
      ),
    },
  ];
  const toggle = (name: string) => ({
    name,
    checked: !!address.get(name),
    onChange: ({ target }: { target: HTMLInputElement }) =>
      address.set({ [name]: target.checked ? "yes" : "" }),
  });
  return (
    <>
      <div className="row spread">
        <SearchBox
          label="A sandbox’s id"
          value={filter.sandboxId}
          onSearch={(sandbox) => address.set({ sandbox })}
        />
        <SearchBox
          label="A user’s or key’s id"
          icon={User}
          value={filter.subject}
          onSearch={(text) => address.set({ who: text })}
        />
        <CheckField label="Show Get and List" {...toggle("reads")} />
        {isOperator && <CheckField label="All projects" {...toggle("all")} />}
        <Button icon={RefreshCw} label="Refresh" onClick={() => query.refetch()} />
      </div>
      <Card>
        <Loaded query={query}>
          {(page) => (
            <TablePage
              label="Audit entries"
              page={page}
              columns={columns}
              keyOf={({ id }) => id}
              empty={
                <Empty icon={ScrollText} title="No entry matches">
                  {page.nextPageToken &&
                    "This stretch of the log has only Get and List calls. Older entries are on the next page."}
                </Empty>
              }
            />
          )}
        </Loaded>
      </Card>
    </>
  );
}

export function Audit() {
  return (
    <Page title="Audit log" about="Who called what, newest first.">
      <Needs need="admin">
        <Entries />
      </Needs>
    </Page>
  );
}
