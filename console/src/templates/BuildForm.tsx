import { useState } from "react";
import { useLocation } from "wouter";

import { FormDialog } from "../components/Dialog";
import { CheckField, LinesField, Segments, TextField } from "../components/fields";
import { NetworkFields, SizeFields, networkFrom, sizeFrom } from "../sandboxes/CreateSandbox";
import { useChange, useServer } from "../server/context";
import type { FormValues } from "../text/formValues";

const SOURCES = [
  { value: "dockerfile", name: "A Dockerfile" },
  { value: "image", name: "An image" },
  { value: "sandbox", name: "A sandbox" },
] as const;

export function BuildForm() {
  const { client } = useServer();
  const [, navigate] = useLocation();
  const change = useChange("builds");
  const [source, setSource] = useState<(typeof SOURCES)[number]["value"]>("dockerfile");

  async function build(values: FormValues) {
    const buildId = await change(
      client.templates.startBuild(values.text("name"), {
        [source]: source === "dockerfile" ? values.exact(source) : values.text(source),
        ...(source === "dockerfile" && {
          ...networkFrom(values),
          noCache: values.checked("noCache"),
        }),
        ...sizeFrom(values),
        start: values.optional("start"),
        readyPort: values.number("readyPort"),
      }),
    );
    return () => navigate(`/templates/builds/${buildId}`);
  }

  // Those that are not chosen are only hidden, so that they keep what was typed.
  const only = (name: typeof source) => ({ hidden: source !== name, disabled: source !== name });
  return (
    <FormDialog title="Build a template" action="Build" onSubmit={build}>
      <TextField
        label="Name"
        name="name"
        placeholder="app, or app:v2"
        hint="A name that is in use moves to the new template."
        required
      />
      <div className="row">
        From
        <Segments label="Source" value={source} options={SOURCES} onChange={setSource} />
      </div>
      <fieldset className="stack" {...only("dockerfile")}>
        <LinesField
          label="Dockerfile"
          name="dockerfile"
          rows={7}
          defaultValue={"FROM base\n"}
          hint="To COPY your own files, use “sandmesh template build”."
          required
        />
        <NetworkFields />
        <CheckField label="Run every step again" name="noCache" />
      </fieldset>
      <fieldset {...only("image")}>
        <TextField label="Image" name="image" placeholder="python:3.13-slim" mono required />
      </fieldset>
      <fieldset {...only("sandbox")}>
        <TextField
          label="Sandbox"
          name="sandbox"
          placeholder="Alias or id"
          hint="The template gets its files, but not its memory or environment."
          required
        />
      </fieldset>
      <details>
        <summary>Size and start command</summary>
        <div className="stack">
          <SizeFields />
          <div className="fields">
            <TextField label="Start command" name="start" placeholder="npm run dev" mono />
            <TextField
              label="Ready when this port listens"
              name="readyPort"
              type="number"
              min={1}
              max={65535}
            />
          </div>
        </div>
      </details>
    </FormDialog>
  );
}
