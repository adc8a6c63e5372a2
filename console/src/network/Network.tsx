import { useQueryClient } from "@tanstack/react-query";
import { Globe, Plus, Unplug, X } from "lucide-react";
import { useState } from "react";
import type { EgressLog } from "sandmesh";

import { useAddress } from "../components/address";
import { Button } from "../components/Button";
import { DialogButton, FormDialog, useOpenDialog } from "../components/Dialog";
import { Segments, SelectField, TextField } from "../components/fields";
import { Card, Empty } from "../components/layout";
import { Loaded } from "../components/Loaded";
import type { SandboxProps } from "../sandboxes/parts";
import { useChange, useRead } from "../server/context";
import { useRefusal } from "../server/permissions";
import { count } from "../text/format";
import { visible } from "../text/visible";
import { Decisions, LeavesPolicy } from "./Decisions";
import { PolicyRules, RULE_HINT } from "./rules";

const POLL_MS = 2000;
// As in the server's log. Denials have their own bound, so allowed traffic cannot push them out.
const KEPT_OF_EACH = 1000;
const RULES_AT_FIRST = 24;
const VIEWS = [
  { value: "", name: "All" },
  { value: "denied", name: "Denied" },
];

function AddRule({ box, info }: SandboxProps) {
  const change = useChange("sandbox", box.id);
  return (
    <FormDialog
      title="Allow a destination"
      action="Allow"
      onSubmit={(values) => change(box.allow(values.text("rule")))}
    >
      <TextField label="Rule" name="rule" hint={RULE_HINT} mono required />
      <LeavesPolicy info={info} />
    </FormDialog>
  );
}

function RemoveRule({ box, info, rule }: SandboxProps & { rule: string }) {
  const change = useChange("sandbox", box.id);
  return (
    <FormDialog
      title="Remove this rule?"
      action="Remove"
      destroys
      onSubmit={() => change(box.revoke(rule))}
    >
      <pre className="exact">{visible(rule)}</pre>
      <p>The connections that it allowed are reset.</p>
      <LeavesPolicy info={info} />
    </FormDialog>
  );
}

function ChoosePolicy({ box }: SandboxProps) {
  const change = useChange("sandbox", box.id);
  const query = useRead(["policies"], (client, signal) => client.policies.list({ signal }));
  const [choice, setChoice] = useState("");
  const chosen = query.data?.find(({ name }) => name === choice);
  return (
    <FormDialog
      title="Follow a named policy"
      action="Replace its rules"
      destroys
      onSubmit={(values) => change(box.setPolicy({ policy: values.text("name") }))}
    >
      <SelectField
        label="Policy"
        name="name"
        required
        value={chosen?.name ?? ""}
        onChange={({ target }) => setChoice(target.value)}
        hint={
          query.data?.length === 0
            ? "The project has none yet. Make one under Policies."
            : "Its rules replace all of the sandbox’s present ones."
        }
      >
        <option value="">Choose one</option>
        {query.data?.map(({ name }) => (
          <option key={name}>{name}</option>
        ))}
      </SelectField>
      <Loaded query={query}>{() => chosen && <PolicyRules policy={chosen} />}</Loaded>
    </FormDialog>
  );
}

function Rules(props: SandboxProps) {
  const { name, allowPublic, effectiveRules: rules } = props.info.networkPolicy;
  const refusal = useRefusal("policy");
  const openDialog = useOpenDialog();
  const [most, setMost] = useState(RULES_AT_FIRST);
  const actions = (
    <>
      <DialogButton refusal={useRefusal("write")} dialog={<ChoosePolicy {...props} />}>
        Use a policy
      </DialogButton>
      <DialogButton icon={Plus} refusal={refusal} dialog={<AddRule {...props} />}>
        Add a rule
      </DialogButton>
    </>
  );
  return (
    <Card title={name ? `Rules of the policy “${visible(name)}”` : "Rules"} actions={actions}>
      <div className="card-body row">
        {rules.slice(0, most).map(({ action, text = "" }, index) =>
          action === "deny" || refusal ? (
            <span key={index} className="chip">
              {action === "deny" && <span className="deleted-count">deny</span>} {visible(text)}
            </span>
          ) : (
            <button
              key={index}
              className="chip"
              aria-label={`Remove ${visible(text)}`}
              onClick={() => openDialog(<RemoveRule {...props} rule={text} />)}
            >
              {visible(text)}
              <X />
            </button>
          ),
        )}
        {rules.length > most && (
          <Button look="quiet" onClick={() => setMost(Infinity)}>
            Show all {rules.length}
          </Button>
        )}
        <span className="muted small">
          {allowPublic
            ? "Any public destination that no rule denies is allowed."
            : rules.length
              ? "Everything else is denied."
              : "It has no rules, so everything is denied, DNS included."}
        </span>
      </div>
    </Card>
  );
}

function Log(props: SandboxProps) {
  const { box, info } = props;
  const address = useAddress();
  const cache = useQueryClient();
  const deniedOnly = address.get("show") === "denied";
  const key = ["sandbox", box.id, "egress"];
  const query = useRead(
    key,
    async (_, signal): Promise<EgressLog> => {
      const known = cache.getQueryData<EgressLog>(key)?.entries ?? [];
      const { entries, dropped } = await box.egressLog({
        afterSequence: known.at(-1)?.sequence,
        signal,
      });
      const all = [...known, ...entries];
      const latest = (allowed: boolean) =>
        all.filter((entry) => entry.allowed === allowed).slice(-KEPT_OF_EACH);
      return {
        entries: [...latest(true), ...latest(false)].sort((a, b) => a.sequence - b.sequence),
        dropped,
      };
    },
    { pollMs: info.state === "running" && POLL_MS },
  );
  const empty = (
    <Empty icon={Globe} title={deniedOnly ? "Nothing was denied" : "No traffic yet"}>
      Each lookup, connection and request appears here, with the reason for its decision.
    </Empty>
  );
  return (
    <Card
      title="Decisions"
      actions={
        <Segments
          label="Decisions shown"
          value={deniedOnly ? "denied" : ""}
          options={VIEWS}
          onChange={(show) => address.set({ show })}
        />
      }
    >
      <Loaded query={query}>
        {({ entries, dropped }) => (
          <>
            <Decisions
              key={String(deniedOnly)}
              entries={entries.filter(({ allowed }) => !(deniedOnly && allowed))}
              sandbox={props}
              empty={empty}
            />
            {dropped > 0 && (
              <p className="card-foot muted small">
                The log has dropped {count(dropped, "older decision")}.
              </p>
            )}
          </>
        )}
      </Loaded>
    </Card>
  );
}

export function Network(props: SandboxProps) {
  if (props.info.offline) {
    return (
      <Card>
        <Empty icon={Unplug} title="This sandbox is offline">
          It has no network device, and takes no rules.
        </Empty>
      </Card>
    );
  }
  return (
    <>
      <Rules {...props} />
      <Log {...props} />
    </>
  );
}
