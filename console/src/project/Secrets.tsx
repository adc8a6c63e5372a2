import { LockKeyhole, Plus, Trash2 } from "lucide-react";
import { useState } from "react";
import type { Secret, SecretFormat } from "sandmesh";

import { DialogButton, FormDialog } from "../components/Dialog";
import { LinesField, SelectField, TextField } from "../components/fields";
import { Card, Empty, Page } from "../components/layout";
import { Loaded } from "../components/Loaded";
import type { Column } from "../components/Table";
import { PagedTable } from "../components/pagedTables";
import { Ago, Chips, Code } from "../components/values";
import { useChange, useRead, useServer } from "../server/context";
import { useRefusal } from "../server/permissions";
import type { FormValues } from "../text/formValues";
import { visible } from "../text/visible";

const FORMATS: Record<SecretFormat, string> = { bearer: "Bearer …", basic: "Basic …", raw: "…" };
// `new-password` keeps a browser from filling in the console's own.
const VALUE = { name: "value", type: "password", autoComplete: "new-password", required: true };
const HOSTS = {
  label: "Hosts",
  name: "hosts",
  placeholder: "api.example.com",
  hint: "One on each line. The value goes nowhere else, and only over TLS.",
  required: true,
};

function CreateSecret() {
  const { client } = useServer();
  const change = useChange("secrets");
  const [format, setFormat] = useState<SecretFormat>("bearer");
  const create = (values: FormValues) =>
    change(
      client.secrets.create(values.text("name"), values.text("value"), {
        hosts: values.lines("hosts"),
        header: values.optional("header"),
        username: values.optional("username"),
        format,
      }),
    );
  return (
    <FormDialog title="New secret" action="Create" onSubmit={create}>
      <TextField label="Name" name="name" placeholder="github" required />
      <TextField label="Value" hint="It is never shown again." {...VALUE} />
      <LinesField {...HOSTS} />
      <div className="fields">
        <TextField label="Header" name="header" placeholder="Authorization" />
        <SelectField
          label="Format"
          name="format"
          value={format}
          onChange={({ target }) => setFormat(target.value as SecretFormat)}
        >
          <option value="bearer">Bearer token</option>
          <option value="basic">Basic, with a username</option>
          <option value="raw">The value alone</option>
        </SelectField>
      </div>
      {format === "basic" && <TextField label="Username" name="username" required />}
    </FormDialog>
  );
}

function Actions({ secret: { name, hosts } }: { secret: Secret }) {
  const { client } = useServer();
  const change = useChange("secrets");
  const refusal = useRefusal("policy");
  const rotate = (values: FormValues) =>
    change(client.secrets.rotate(name, values.text("value"), { hosts: values.lines("hosts") }));
  const rotation = (
    <FormDialog title={`Rotate ${visible(name)}`} action="Rotate" onSubmit={rotate}>
      <TextField
        label="New value"
        hint="It replaces the old one for good, from each sandbox’s next request."
        {...VALUE}
      />
      <LinesField {...HOSTS} defaultValue={hosts.join("\n")} />
    </FormDialog>
  );
  const removal = (
    <FormDialog
      title={`Delete ${visible(name)}?`}
      action="Delete"
      destroys
      onSubmit={() => change(client.secrets.delete(name))}
    >
      <p>Its value is lost for good. A secret that a sandbox still uses cannot be deleted.</p>
    </FormDialog>
  );
  return (
    <>
      <DialogButton refusal={refusal} dialog={rotation}>
        Rotate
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

const COLUMNS: Column<Secret>[] = [
  { name: "Secret", kind: "main", cell: ({ name }) => <strong>{visible(name)}</strong> },
  { name: "Sent to", kind: "wrap", cell: ({ hosts }) => <Chips texts={hosts} /> },
  {
    name: "As",
    kind: "wrap",
    cell: ({ header, format }) => <Code>{`${header || "Authorization"}: ${FORMATS[format]}`}</Code>,
  },
  { name: "Version", kind: "number", cell: ({ version }) => version },
  { name: "Changed", cell: ({ updateTime }) => <Ago time={updateTime} /> },
  { name: "Actions", kind: "actions", cell: (secret) => <Actions secret={secret} /> },
];

export function Secrets() {
  const query = useRead(["secrets"], (client, signal) => client.secrets.list({ signal }));
  const create = (
    <DialogButton
      look="primary"
      icon={Plus}
      refusal={useRefusal("policy")}
      dialog={<CreateSecret />}
    >
      New secret
    </DialogButton>
  );
  const empty = (
    <Empty icon={LockKeyhole} title="No secrets">
      Store a token here and name it when you create a sandbox. Its requests then carry the token,
      and it never sees it.
    </Empty>
  );
  return (
    <Page
      title="Secrets"
      about="Credentials that the proxy adds to a sandbox’s requests."
      actions={create}
    >
      <Card>
        <Loaded query={query}>
          {(secrets) => (
            <PagedTable
              label="Secrets"
              rows={secrets}
              columns={COLUMNS}
              keyOf={({ name }) => name}
              empty={empty}
            />
          )}
        </Loaded>
      </Card>
    </Page>
  );
}
