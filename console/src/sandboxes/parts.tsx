/** What several screens show of a sandbox. */

import { Play, Tag, X } from "lucide-react";
import type { LabelFilter, Resources, Sandbox, SandboxInfo, State } from "sandmesh";
import { Link } from "wouter";

import { useAddress } from "../components/address";
import { Button } from "../components/Button";
import { SearchBox } from "../components/fields";
import type { Tone } from "../components/Notice";
import { Badge } from "../components/values";
import { useChange } from "../server/context";
import { useRefusal } from "../server/permissions";
import { count, mebibytes, sentence } from "../text/format";
import { visible } from "../text/visible";
import { noteRequest } from "./OnRequest";

/** What each of a sandbox's tabs is given: a handle, and the latest record. */
export interface SandboxProps {
  box: Sandbox;
  info: SandboxInfo;
}

const TONES: Record<State, Tone> = {
  pending: "info",
  running: "good",
  paused: "warn",
  suspended: "plain",
  failed: "bad",
  deleted: "plain",
};

export function StateBadge({ state }: { state: State }) {
  return (
    <Badge tone={TONES[state]} busy={state === "pending"}>
      {sentence(state)}
    </Badge>
  );
}

export function nameOf({ alias, id }: { alias: string; id: string }): string {
  return visible(alias || id);
}

/** A link by the alias, with the id below it. */
export function NameCell({ href, alias, id }: { href?: string; alias: string; id: string }) {
  const name = <span className={alias ? undefined : "mono"}>{nameOf({ alias, id })}</span>;
  return (
    <>
      {href ? <Link href={href}>{name}</Link> : <strong>{name}</strong>}
      {alias && <div className="identifier">{id}</div>}
    </>
  );
}

export function sizeOf({ vcpus, memoryMib }: Resources): string {
  return `${count(vcpus, "vCPU")} · ${mebibytes(memoryMib)}`;
}

export function WakeButton({ box }: { box: Sandbox }) {
  const change = useChange("sandbox", box.id);
  const wake = () => {
    noteRequest();
    return change(box.wake());
  };
  return (
    <Button icon={Play} refusal={useRefusal("write")} onClick={wake}>
      Wake it
    </Button>
  );
}

/** The labels in the address, each `key=value` or a bare `key`. */
export function useLabelFilter(): LabelFilter {
  const pairs = useAddress()
    .all("label")
    .map((text) => {
      const at = text.indexOf("=");
      return at < 0 ? [text, null] : [text.slice(0, at), text.slice(at + 1)];
    });
  return Object.fromEntries(pairs) as LabelFilter;
}

/** Adds labels to the address, and shows those that are there. */
export function LabelSearch() {
  const address = useAddress();
  const labels = address.all("label");
  const keyOf = (text: string) => text.split("=", 1)[0];
  const others = (text: string) => labels.filter((each) => keyOf(each) !== keyOf(text));
  return (
    <>
      <SearchBox
        label="Filter by label"
        placeholder="Label, as key=value"
        icon={Tag}
        onSearch={(text) => address.set({ label: [...others(text), text] })}
      />
      {labels.map((text) => (
        <button
          key={text}
          className="chip"
          aria-label={`Remove the filter ${visible(text)}`}
          onClick={() => address.set({ label: others(text) })}
        >
          {visible(text)}
          <X />
        </button>
      ))}
    </>
  );
}
