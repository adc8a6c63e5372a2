import { KeyRound, Plus } from "lucide-react";
import type { ApiKey, Scope } from "sandmesh";

import { useAddress } from "../components/address";
import { CopyButton } from "../components/Button";
import { DialogButton, FormDialog, useOpenDialog } from "../components/Dialog";
import { CheckField, LinesField, TextField } from "../components/fields";
import { Card, Empty, Page } from "../components/layout";
import { Loaded } from "../components/Loaded";
import { usePage } from "../components/paging";
import type { Column } from "../components/Table";
import { TablePage } from "../components/pagedTables";
import { Ago, Badge, Chips, labelTexts } from "../components/values";
import { NameCell, nameOf } from "../sandboxes/parts";
import { useChange, useRead, useServer } from "../server/context";
import { Needs, useRefusal } from "../server/permissions";
import type { FormValues } from "../text/formValues";

const SCOPES: [scope: Scope, meaning: string, usual: boolean][] = [
  ["read", "Metadata and reports, never output or files", true],
  ["write", "Create, change and delete sandboxes", true],
  ["exec", "Commands, files and ports", true],
  ["templates", "Build and delete templates", false],
  ["policy", "Network rules and secrets", false],
];
const DAY_MS = 86_400_000;

function ShowSecret({ secret }: { secret: string }) {
  return (
    <FormDialog
      title="Copy your new key"
      action="Done"
      withoutCancel
      onSubmit={() => Promise.resolve()}
    >
      <p>
        It is shown only this once. Give it to your application as <code>SANDMESH_API_KEY</code>.
      </p>
      <div className="named">
        <pre className="exact">{secret}</pre>
        <CopyButton text={secret} label="Copy the key" />
      </div>
    </FormDialog>
  );
}

function CreateKey() {
  const { client } = useServer();
  const change = useChange("keys");
  const openDialog = useOpenDialog();
  async function create(values: FormValues) {
    const days = values.number("days");
    const options = {
      scopes: values.all("scope") as Scope[],
      sandboxLabels: values.pairs("labels"),
      ttlMs: days && days * DAY_MS,
    };
    const key = await change(client.keys.create(values.text("name"), options));
    openDialog(<ShowSecret secret={key.secret} />);
  }
  return (
    <FormDialog title="New API key" action="Create" onSubmit={create}>
      <div className="fields">
        <TextField label="Name" name="name" placeholder="What it is for" required />
        <TextField
          label="Expires after (days)"
          name="days"
          type="number"
          min={1}
          placeholder="Never"
        />
      </div>
      <fieldset>
        <legend>Scopes</legend>
        {SCOPES.map(([scope, meaning, usual]) => (
          <CheckField
            key={scope}
            label={scope}
            hint={`· ${meaning}`}
            name="scope"
            value={scope}
            defaultChecked={usual}
          />
        ))}
      </fieldset>
      <LinesField
        label="Only sandboxes labelled"
        name="labels"
        placeholder="team=search"
        hint="Optional. Other sandboxes do not exist for this key."
      />
    </FormDialog>
  );
}

function Revoke({ apiKey }: { apiKey: ApiKey }) {
  const { client } = useServer();
  const change = useChange("keys");
  if (apiKey.revokeTime) return <Badge tone="plain">Revoked</Badge>;
  const confirmation = (
    <FormDialog
      title={`Revoke ${nameOf({ alias: apiKey.displayName, id: apiKey.id })}?`}
      action="Revoke"
      destroys
      onSubmit={() => change(client.keys.revoke(apiKey.id))}
    >
      <p>
        Everything that uses this key stops working at once, open streams included. This cannot be
        undone.
      </p>
    </FormDialog>
  );
  return (
    <DialogButton look="danger" dialog={confirmation}>
      Revoke
    </DialogButton>
  );
}

const COLUMNS: Column<ApiKey>[] = [
  {
    name: "Key",
    kind: "main",
    cell: ({ displayName, id }) => <NameCell alias={displayName} id={id} />,
  },
  { name: "Scopes", kind: "wrap", cell: ({ scopes }) => <Chips texts={scopes} /> },
  {
    name: "Sandboxes",
    kind: "wrap",
    cell: ({ sandboxLabels }) =>
      Object.keys(sandboxLabels).length ? <Chips texts={labelTexts(sandboxLabels)} /> : "All",
  },
  { name: "Created", cell: ({ createTime }) => <Ago time={createTime} /> },
  { name: "Expires", cell: ({ expireTime }) => (expireTime ? <Ago time={expireTime} /> : "Never") },
  { name: "Actions", kind: "actions", cell: (apiKey) => <Revoke apiKey={apiKey} /> },
];

function KeyList() {
  const address = useAddress();
  const filter = { showRevoked: !!address.get("revoked"), ...usePage() };
  const query = useRead(["keys", filter], (client, signal) =>
    client.keys.page({ ...filter, signal }),
  );
  const empty = (
    <Empty icon={KeyRound} title="No API keys">
      Make one for each application, with only the scopes that it needs.
    </Empty>
  );
  return (
    <>
      <CheckField
        label="Show revoked keys"
        name="revoked"
        checked={filter.showRevoked}
        onChange={({ target }) => address.set({ revoked: target.checked ? "yes" : "" })}
      />
      <Card>
        <Loaded query={query}>
          {(page) => (
            <TablePage
              label="API keys"
              page={page}
              columns={COLUMNS}
              keyOf={({ id }) => id}
              empty={empty}
            />
          )}
        </Loaded>
      </Card>
    </>
  );
}

export function Keys() {
  const create = !useRefusal("admin") && (
    <DialogButton look="primary" icon={Plus} dialog={<CreateKey />}>
      New key
    </DialogButton>
  );
  return (
    <Page title="API keys" about="The credentials of the project’s applications." actions={create}>
      <Needs need="admin">
        <KeyList />
      </Needs>
    </Page>
  );
}
