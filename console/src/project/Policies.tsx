import { Plus, Shield, Trash2 } from "lucide-react";
import { useState } from "react";
import { type Policy, SandmeshError } from "sandmesh";

import { DialogButton, FormDialog } from "../components/Dialog";
import { CheckField, LinesField, TextField } from "../components/fields";
import { Card, Empty, Page } from "../components/layout";
import { Loaded } from "../components/Loaded";
import { Notice } from "../components/Notice";
import type { Column } from "../components/Table";
import { PagedTable } from "../components/pagedTables";
import { Ago } from "../components/values";
import { PolicyRules, RULE_HINT } from "../network/rules";
import { useChange, useRead, useServer } from "../server/context";
import { useRefusal } from "../server/permissions";
import { count } from "../text/format";
import type { FormValues } from "../text/formValues";
import { visible } from "../text/visible";

const RULES_IN_A_ROW = 8;

function PolicyForm({ policy }: { policy?: Policy }) {
  const { client } = useServer();
  const change = useChange("policies");
  // What someone else saved while this form was open.
  const [newer, setNewer] = useState<Policy>();
  const { allow = [], deny = [], allowPublic } = policy?.networkPolicy ?? {};
  const rules = (newer ?? policy)?.networkPolicy.rules ?? [];
  async function save(values: FormValues) {
    const options = {
      description: values.text("description"),
      allow: values.lines("allow"),
      deny: values.lines("deny"),
      allowPublic: values.checked("public"),
      rules,
    };
    if (!policy) return change(client.policies.create(values.text("name"), options));
    try {
      const { etag } = newer ?? policy;
      return await change(client.policies.update(policy.name, { ...options, etag }));
    } catch (error) {
      if (!(error instanceof SandmeshError && error.reason === "ETAG_MISMATCH")) throw error;
      setNewer(await client.policies.get(policy.name));
      throw new Error("Someone has changed it meanwhile. Save again to replace their version.", {
        cause: error,
      });
    }
  }
  return (
    <FormDialog
      title={policy ? `Edit ${visible(policy.name)}` : "New policy"}
      action={policy ? "Save" : "Create"}
      onSubmit={save}
    >
      {policy ? (
        <p className="muted">
          Every sandbox that follows it gets the change, and loses the connections that it forbids.
        </p>
      ) : (
        <TextField
          label="Name"
          name="name"
          hint="The one named “default” applies to sandboxes that give none."
          required
        />
      )}
      <TextField label="Description" name="description" defaultValue={policy?.description} />
      <LinesField
        label="Allow"
        name="allow"
        rows={4}
        defaultValue={allow.join("\n")}
        hint={`One rule on each line. ${RULE_HINT}`}
      />
      <LinesField
        label="Deny"
        name="deny"
        defaultValue={deny.join("\n")}
        hint="A deny rule wins over any allow rule."
      />
      <CheckField
        label="Allow any public destination that no rule denies"
        name="public"
        defaultChecked={allowPublic}
      />
      {newer && (
        <Notice tone="warn" title="Its rules are now">
          <PolicyRules policy={newer} />
        </Notice>
      )}
      {rules.length > 0 && (
        <p className="muted">It also keeps its {count(rules.length, "rule")} in full form.</p>
      )}
    </FormDialog>
  );
}

function Actions({ policy }: { policy: Policy }) {
  const { client } = useServer();
  const change = useChange("policies");
  const refusal = useRefusal("policy");
  const name = visible(policy.name);
  const removal = (
    <FormDialog
      title={`Delete ${name}?`}
      action="Delete"
      destroys
      onSubmit={() => change(client.policies.delete(policy.name))}
    >
      <p>Its rules are lost. A policy that a sandbox still follows cannot be deleted.</p>
    </FormDialog>
  );
  return (
    <>
      <DialogButton refusal={refusal} dialog={<PolicyForm policy={policy} />}>
        Edit
      </DialogButton>
      <DialogButton
        look="quiet"
        icon={Trash2}
        label={`Delete ${name}`}
        refusal={refusal}
        dialog={removal}
      />
    </>
  );
}

const COLUMNS: Column<Policy>[] = [
  {
    name: "Policy",
    kind: "main",
    cell: ({ name, description }) => (
      <>
        <strong>{visible(name)}</strong>
        <div className="muted small clamp">{visible(description)}</div>
      </>
    ),
  },
  {
    name: "Rules",
    kind: "wrap",
    plain: true,
    cell: (policy) => <PolicyRules policy={policy} most={RULES_IN_A_ROW} />,
  },
  { name: "Changed", cell: ({ updateTime }) => <Ago time={updateTime} /> },
  { name: "Actions", kind: "actions", cell: (policy) => <Actions policy={policy} /> },
];

export function Policies() {
  const query = useRead(["policies"], (client, signal) => client.policies.list({ signal }));
  const create = (
    <DialogButton look="primary" icon={Plus} refusal={useRefusal("policy")} dialog={<PolicyForm />}>
      New policy
    </DialogButton>
  );
  const empty = (
    <Empty icon={Shield} title="No named policies">
      Without one named “default”, a sandbox that gives no rules reaches nothing.
    </Empty>
  );
  return (
    <Page
      title="Policies"
      about="Named sets of network rules, which any sandbox can follow."
      actions={create}
    >
      <Card>
        <Loaded query={query}>
          {(policies) => (
            <PagedTable
              label="Policies"
              rows={policies}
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
