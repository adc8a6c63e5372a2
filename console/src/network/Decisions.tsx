import { Check } from "lucide-react";
import type { ReactNode } from "react";
import type { EgressLogEntry, SandboxInfo } from "sandmesh";

import { DialogButton, FormDialog } from "../components/Dialog";
import { Notice } from "../components/Notice";
import type { Column } from "../components/Table";
import { PagedTable } from "../components/pagedTables";
import { toast } from "../components/Toasts";
import { Badge, Code, Moment } from "../components/values";
import { type SandboxProps, nameOf } from "../sandboxes/parts";
import { useChange } from "../server/context";
import { useRefusal } from "../server/permissions";
import { visible } from "../text/visible";
import { type Offer, causeOf, offerFor, whyNoRule } from "./advice";

/** Warns that a change of one rule ends the tie to a named policy. */
export function LeavesPolicy({
  info: {
    networkPolicy: { name },
  },
}: {
  info: SandboxInfo;
}) {
  if (!name) return null;
  return (
    <Notice tone="warn">
      The sandbox gets its own copy of the policy “{visible(name)}”, and no longer follows changes
      to it.
    </Notice>
  );
}

function Allow({ offer, box, info }: SandboxProps & { offer: Offer }) {
  const change = useChange("sandbox", box.id);
  async function allow() {
    await change(box.allow(offer.rule));
    toast(`Allowed ${offer.rule}. The sandbox can try again.`);
  }
  return (
    <FormDialog title={`Add this rule to ${nameOf(info)}?`} action="Allow" onSubmit={allow}>
      <pre className="exact">{offer.rule}</pre>
      <p>
        <strong>It allows:</strong> {offer.meaning}
      </p>
      <p className="muted">
        The sandbox chose this destination, and can send it anything that it holds. Allow it only if
        you know it.
      </p>
      <LeavesPolicy info={info} />
    </FormDialog>
  );
}

function hasRule({ networkPolicy }: SandboxInfo, text: string): boolean {
  return networkPolicy.effectiveRules.some((rule) => rule.action !== "deny" && rule.text === text);
}

/** One name and port cannot have two modes, so a passthrough rule must replace the name's own. */
function mustReplace(entry: EgressLogEntry, info: SandboxInfo): boolean {
  return (
    entry.reason === "handshake_failed" && !entry.rule.includes("*") && hasRule(info, entry.rule)
  );
}

function Remedy({ entry, ...sandbox }: SandboxProps & { entry: EgressLogEntry }) {
  const refusal = useRefusal("policy");
  const offer = offerFor(entry);
  if (!offer || mustReplace(entry, sandbox.info)) return null;
  if (hasRule(sandbox.info, offer.rule))
    return (
      <span className="named muted small">
        <Check />
        Now allowed
      </span>
    );
  return (
    <DialogButton refusal={refusal} dialog={<Allow {...sandbox} offer={offer} />}>
      Allow…
    </DialogButton>
  );
}

function Destination({
  entry: { kind, method, host, port, path, count },
}: {
  entry: EgressLogEntry;
}) {
  return (
    <>
      <strong>
        <Code>{port ? `${host}:${port}` : host}</Code>
      </strong>
      <div className="identifier clamp">
        {visible(
          [kind === "dns" ? "DNS lookup" : kind.toUpperCase(), method, path]
            .filter(Boolean)
            .join(" "),
        )}
        {count > 1 && ` · ${count.toLocaleString("en")} times`}
      </div>
    </>
  );
}

function Reason({ entry, info }: { entry: EgressLogEntry; info: SandboxInfo | undefined }) {
  const offer = offerFor(entry);
  let advice;
  if (!entry.allowed && !offer) advice = whyNoRule(entry);
  else if (offer && info && mustReplace(entry, info))
    advice = (
      <>
        Replace that rule with <Code>{offer.rule}</Code>.
      </>
    );
  return (
    <div>
      {causeOf(entry)}
      {entry.rule && entry.reason !== "allowed_public" && (
        <>
          : <Code>{entry.rule}</Code>
        </>
      )}
      {advice && <div className="muted small">{advice}</div>}
    </div>
  );
}

interface Props {
  /** Oldest first, as the server gives them. */
  entries: readonly EgressLogEntry[];
  /** With it, a denial can be allowed. */
  sandbox?: SandboxProps;
  empty?: ReactNode;
}

/** The network policy's decisions, newest first. */
export function Decisions({ entries, sandbox, empty }: Props) {
  const columns: Column<EgressLogEntry>[] = [
    { name: "Time", plain: true, cell: (entry) => <Moment time={entry.time} /> },
    {
      name: "Decision",
      plain: true,
      cell: ({ allowed }) => (
        <Badge tone={allowed ? "good" : "bad"}>{allowed ? "Allowed" : "Denied"}</Badge>
      ),
    },
    { name: "Destination", kind: "main", cell: (entry) => <Destination entry={entry} /> },
    {
      name: "Reason",
      kind: "wrap",
      plain: true,
      cell: (entry) => <Reason entry={entry} info={sandbox?.info} />,
    },
  ];
  if (sandbox)
    columns.push({
      name: "Actions",
      kind: "actions",
      cell: (entry) => <Remedy entry={entry} {...sandbox} />,
    });
  return (
    <PagedTable
      label="Network decisions"
      rows={entries.toReversed()}
      columns={columns}
      keyOf={(entry, index) => `${entry.sequence || index} ${entry.time.getTime()}`}
      empty={empty}
    />
  );
}
