import { useQueryClient } from "@tanstack/react-query";
import { Hammer, Trash2 } from "lucide-react";
import { useEffect } from "react";
import type { Build, Template } from "sandmesh";
import { Link } from "wouter";

import { DialogButton, FormDialog } from "../components/Dialog";
import { Card, Empty, Page } from "../components/layout";
import { Loaded } from "../components/Loaded";
import { usePage } from "../components/paging";
import type { Column } from "../components/Table";
import { PagedTable, TablePage } from "../components/pagedTables";
import { Ago } from "../components/values";
import { CreateSandbox } from "../sandboxes/CreateSandbox";
import { NameCell, sizeOf } from "../sandboxes/parts";
import { useChange, useRead, useServer } from "../server/context";
import { Needs, useRefusal } from "../server/permissions";
import { bytes, sentence } from "../text/format";
import { shorten, visible } from "../text/visible";
import { BuildForm } from "./BuildForm";
import { BuildBadge, buildTime } from "./BuildPage";

const POLL_MS = 5000;
const BUILDS_A_PAGE = 20;
// `sha256:` and twelve digits.
const DIGEST_CHARACTERS = 19;

function Actions({ template }: { template: Template }) {
  const { client } = useServer();
  const change = useChange("templates");
  const name = template.name || template.digest;
  const refusal =
    useRefusal("templates") ??
    (template.provenance ? undefined : "A built-in template cannot be deleted.");
  const removal = (
    <FormDialog
      title={`Delete ${visible(name)}?`}
      action="Delete"
      destroys
      onSubmit={() => change(client.templates.delete(name))}
    >
      <p>New sandboxes can no longer name it. Existing sandboxes and snapshots are unaffected.</p>
    </FormDialog>
  );
  return (
    <>
      <DialogButton refusal={useRefusal("write")} dialog={<CreateSandbox template={name} />}>
        New sandbox
      </DialogButton>
      <DialogButton
        look="quiet"
        icon={Trash2}
        label={`Delete ${visible(name)}`}
        refusal={refusal}
        dialog={removal}
      />
    </>
  );
}

const TEMPLATE_COLUMNS: Column<Template>[] = [
  {
    name: "Template",
    kind: "main",
    cell: ({ name, digest }) => (
      <NameCell
        alias={name}
        id={digest ? shorten(digest, DIGEST_CHARACTERS) : "Built on its first use"}
      />
    ),
  },
  {
    name: "Source",
    plain: true,
    cell: ({ provenance }) => (provenance ? sentence(provenance.kind) : "Built in"),
  },
  {
    name: "Default size",
    plain: true,
    cell: ({ digest, resources }) => digest && <span className="muted">{sizeOf(resources)}</span>,
  },
  { name: "Disk", kind: "number", cell: ({ sizeBytes }) => sizeBytes > 0 && bytes(sizeBytes) },
  { name: "Built", cell: ({ provenance, createTime }) => provenance && <Ago time={createTime} /> },
  { name: "Actions", kind: "actions", cell: (template) => <Actions template={template} /> },
];

const BUILD_COLUMNS: Column<Build>[] = [
  {
    name: "Build",
    kind: "main",
    cell: ({ id, names }) => (
      <>
        <Link href={`/templates/builds/${id}`}>{visible(names.join(", ") || id)}</Link>
        <div className="identifier">{id}</div>
      </>
    ),
  },
  { name: "State", plain: true, cell: (build) => <BuildBadge build={build} /> },
  { name: "Began", cell: ({ createTime }) => <Ago time={createTime} /> },
  { name: "Took", kind: "number", cell: buildTime },
];

function Builds() {
  const page = usePage(BUILDS_A_PAGE);
  const query = useRead(
    ["builds", page],
    (client, signal) => client.templates.buildsPage({ ...page, signal }),
    {
      pollMs: (builds) => !!builds?.items.some(({ state }) => state === "running") && POLL_MS,
    },
  );
  const cache = useQueryClient();
  const succeeded = query.data?.items
    .flatMap(({ id, state }) => (state === "succeeded" ? id : []))
    .join();
  useEffect(() => {
    if (succeeded) void cache.invalidateQueries({ queryKey: ["templates"] });
  }, [cache, succeeded]);
  const empty = (
    <Empty icon={Hammer} title="No builds in the last 7 days">
      Build a template from a Dockerfile, an image or a sandbox that you have prepared.
    </Empty>
  );
  return (
    <Card title="Builds">
      <Loaded query={query}>
        {(page) => (
          <TablePage
            label="Builds"
            page={page}
            columns={BUILD_COLUMNS}
            keyOf={({ id }) => id}
            empty={empty}
          />
        )}
      </Loaded>
    </Card>
  );
}

export function Templates() {
  const query = useRead(["templates"], (client, signal) => client.templates.list({ signal }));
  const build = (
    <DialogButton
      look="primary"
      icon={Hammer}
      refusal={useRefusal("templates")}
      dialog={<BuildForm />}
    >
      Build a template
    </DialogButton>
  );
  return (
    <Page
      title="Templates"
      about="The disks and defaults that sandboxes start from."
      actions={build}
    >
      <Card>
        <Loaded query={query}>
          {(templates) => (
            <PagedTable
              label="Templates"
              rows={templates.filter(({ name, provenance }) => name || provenance)}
              columns={TEMPLATE_COLUMNS}
              keyOf={({ name, digest }) => name + digest}
              empty={<Empty icon={Hammer} title="No templates" />}
            />
          )}
        </Loaded>
      </Card>
      <Needs need="templates">
        <Builds />
      </Needs>
    </Page>
  );
}
