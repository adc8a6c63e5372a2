import { useState } from "react";
import type { Resources, Snapshot } from "sandmesh";
import { useLocation } from "wouter";

import { FormDialog } from "../components/Dialog";
import { LinesField, SelectField, TextField } from "../components/fields";
import { useChange, useRead, useServer } from "../server/context";
import { useRefusal } from "../server/permissions";
import type { FormValues } from "../text/formValues";
import { visible } from "../text/visible";
import { nameOf } from "./parts";

// Choices that no template or policy can be named.
const IMAGE = " image";
const OWN_RULES = " rules";
const MINUTE_MS = 60_000;

export function SizeFields({ present }: { present?: Resources }) {
  const amount = (name: keyof Resources) => ({
    name,
    type: "number",
    min: 1,
    placeholder: String(present?.[name] ?? "Default"),
  });
  return (
    <div className="fields">
      <TextField label="vCPUs" {...amount("vcpus")} />
      <TextField label="Memory (MiB)" {...amount("memoryMib")} />
      <TextField label="Disk (MiB)" {...amount("diskMib")} />
    </div>
  );
}

export function sizeFrom(values: FormValues): Partial<Resources> {
  return {
    vcpus: values.number("vcpus"),
    memoryMib: values.number("memoryMib"),
    diskMib: values.number("diskMib"),
  };
}

/** Chooses a named policy, or for those who may write rules, takes those. */
export function NetworkFields() {
  const [choice, setChoice] = useState("");
  const policies = useRead(["policies"], (client, signal) => client.policies.list({ signal })).data;
  const refusal = useRefusal("policy");
  const hasDefault = policies?.some(({ name }) => name === "default");
  return (
    <>
      <SelectField
        label="Network"
        name="policy"
        value={choice}
        onChange={(event) => setChoice(event.target.value)}
      >
        <option value="">
          {!policies
            ? "The project’s default"
            : hasDefault
              ? "The policy “default”"
              : "The default, now deny all"}
        </option>
        {policies?.map(
          ({ name }) =>
            name !== "default" && (
              <option key={name} value={name}>
                The policy “{name}”
              </option>
            ),
        )}
        <option value={OWN_RULES} disabled={!!refusal}>
          Only these hosts…{refusal && " (needs the policy scope)"}
        </option>
      </SelectField>
      {choice === OWN_RULES && (
        <LinesField
          label="Allow"
          name="allow"
          placeholder="api.example.com"
          hint="One rule on each line."
        />
      )}
    </>
  );
}

export function networkFrom(values: FormValues) {
  return values.exact("policy") === OWN_RULES
    ? { allow: values.lines("allow") }
    : { policy: values.optional("policy") };
}

function SourceFields({ template }: { template: string }) {
  const [choice, setChoice] = useState(template);
  const templates = useRead(["templates"], (client, signal) =>
    client.templates.list({ signal }),
  ).data;
  const names = new Set([template, ...(templates ?? []).map(({ name }) => name).filter(Boolean)]);
  const needsBuild = templates?.some(({ name, digest }) => name === choice && !digest);
  const slow = "Its first use builds it, which can take a few minutes.";
  return (
    <>
      <SelectField
        label="Template"
        name="template"
        value={choice}
        hint={needsBuild && slow}
        onChange={(event) => setChoice(event.target.value)}
      >
        {[...names].map((name) => (
          <option key={name} value={name}>
            {visible(name)}
          </option>
        ))}
        <option value={IMAGE}>An image from a registry…</option>
      </SelectField>
      {choice === IMAGE && (
        <TextField
          label="Image"
          name="image"
          placeholder="python:3.13-slim"
          hint={slow}
          mono
          required
        />
      )}
    </>
  );
}

export function CreateSandbox({
  template = "base",
  snapshot,
}: {
  template?: string;
  snapshot?: Snapshot;
}) {
  const { client } = useServer();
  const [, navigate] = useLocation();
  const change = useChange("sandboxes");

  async function create(values: FormValues) {
    const image = values.optional("image");
    const [idle, life] = [values.number("idle"), values.number("life")];
    const box = await change(
      client.create({
        ...(snapshot ? { snapshot } : image ? { image } : { template: values.text("template") }),
        ...sizeFrom(values),
        ...networkFrom(values),
        alias: values.optional("alias"),
        labels: values.pairs("labels"),
        env: values.pairs("env"),
        idleTimeoutMs: idle && idle * MINUTE_MS,
        ttlMs: life && life * MINUTE_MS,
      }),
    );
    return () => navigate(`/sandboxes/${box.id}`);
  }

  return (
    <FormDialog
      title={snapshot ? `New sandbox from ${nameOf(snapshot)}` : "New sandbox"}
      action="Create"
      onSubmit={create}
    >
      <TextField
        label="Alias"
        name="alias"
        placeholder="Optional"
        hint="A name that can stand for its id."
      />
      {!snapshot && <SourceFields template={template} />}
      <NetworkFields />
      <LinesField
        label="Labels"
        name="labels"
        placeholder="team=search"
        hint="One key=value on each line."
      />
      <details>
        <summary>Size, timers and environment</summary>
        <div className="stack">
          {!snapshot && <SizeFields />}
          <div className="fields">
            <TextField
              label="Suspend when idle for (min)"
              name="idle"
              type="number"
              min={1}
              placeholder="15"
            />
            <TextField
              label="Delete after (min)"
              name="life"
              type="number"
              min={1}
              placeholder="Never"
            />
          </div>
          <LinesField label="Environment" name="env" placeholder="NAME=value" />
        </div>
      </details>
    </FormDialog>
  );
}
