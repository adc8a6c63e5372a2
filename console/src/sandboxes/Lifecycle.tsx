import { GitFork, Moon, Pause, Play, RotateCw, Trash2 } from "lucide-react";
import { useLocation } from "wouter";

import { Button } from "../components/Button";
import { DialogButton, FormDialog } from "../components/Dialog";
import { LinesField, TextField } from "../components/fields";
import { toast } from "../components/Toasts";
import { labelTexts } from "../components/values";
import { useChange } from "../server/context";
import { useRefusal } from "../server/permissions";
import { count } from "../text/format";
import type { FormValues } from "../text/formValues";
import { SizeFields, sizeFrom } from "./CreateSandbox";
import { type SandboxProps, nameOf } from "./parts";

function Fork({ box, info }: SandboxProps) {
  const [, navigate] = useLocation();
  async function fork(values: FormValues) {
    const children = await box.fork({
      count: values.number("count"),
      labels: values.pairs("labels"),
    });
    toast(`Made ${count(children.length, "copy", "copies")} of ${nameOf(info)}.`);
    return () => navigate(children.length === 1 ? `/sandboxes/${children[0]?.id}` : "/sandboxes");
  }
  return (
    <FormDialog title={`Fork ${nameOf(info)}`} action="Fork" onSubmit={fork}>
      <p className="muted">
        Each copy has its files, memory and running commands, but not its secrets.
      </p>
      <TextField
        label="Copies"
        name="count"
        type="number"
        min={1}
        max={100}
        defaultValue={1}
        required
      />
      <LinesField label="More labels" name="labels" placeholder="attempt=2" />
    </FormDialog>
  );
}

function Restart({ box, info }: SandboxProps) {
  const change = useChange("sandbox", box.id);
  return (
    <FormDialog
      title={`Restart ${nameOf(info)}?`}
      action="Restart"
      destroys
      onSubmit={(values) => change(box.restart(sizeFrom(values)))}
    >
      <p>
        It boots again from its disk. Its memory and its running commands are lost, and its files
        are kept.
      </p>
      <details>
        <summary>Change its size</summary>
        <SizeFields present={info.resources} />
      </details>
    </FormDialog>
  );
}

function Delete({ box, info }: SandboxProps) {
  const [, navigate] = useLocation();
  const change = useChange("sandboxes");
  async function remove() {
    await change(box.delete());
    toast(`Deleted ${nameOf(info)}.`);
    return () => navigate("/sandboxes");
  }
  return (
    <FormDialog title={`Delete ${nameOf(info)}?`} action="Delete" destroys onSubmit={remove}>
      {info.alias && <p className="identifier">{info.id}</p>}
      <p>Its files, memory and output are lost for good. Its snapshots and its report are kept.</p>
    </FormDialog>
  );
}

export function Rename({ box, info }: SandboxProps) {
  const change = useChange("sandbox", box.id);
  /** Applies only what was edited, to the sandbox as it is now: its agent may change it too. */
  async function save(values: FormValues) {
    const shown = new Map(Object.entries(info.labels));
    const typed = new Map(Object.entries(values.pairs("labels")));
    // A field's lines are trimmed, and a label need not be.
    const isUnedited = (key: string) => typed.get(key) === shown.get(key)?.trim();
    const { labels, etag } = await box.refresh();
    const merged = [
      ...Object.entries(labels).filter(([key]) => isUnedited(key)),
      ...[...typed].filter(([key]) => !isUnedited(key)),
    ];
    const alias = values.text("alias");
    await change(
      box.update({
        alias: alias === info.alias ? undefined : alias || null,
        labels: Object.fromEntries(merged),
        etag,
      }),
    );
  }
  return (
    <FormDialog title="Alias and labels" action="Save" onSubmit={save}>
      <TextField label="Alias" name="alias" defaultValue={info.alias} />
      <LinesField
        label="Labels"
        name="labels"
        rows={5}
        defaultValue={labelTexts(info.labels).join("\n")}
        hint="One key=value on each line."
      />
    </FormDialog>
  );
}

/** The calls that move a sandbox, as far as its state allows them. */
export function Lifecycle(props: SandboxProps) {
  const {
    box,
    info: { state },
  } = props;
  const refusal = useRefusal("write");
  const change = useChange("sandbox", box.id);
  const isParked = state === "paused" || state === "suspended";
  return (
    <>
      {(isParked || state === "running") && (
        <>
          <Button
            icon={isParked ? Play : Pause}
            refusal={refusal}
            onClick={() => change(isParked ? box.wake() : box.pause())}
          >
            {isParked ? "Wake" : "Pause"}
          </Button>
          {state !== "suspended" && (
            <Button icon={Moon} refusal={refusal} onClick={() => change(box.suspend())}>
              Suspend
            </Button>
          )}
          <DialogButton icon={GitFork} refusal={refusal} dialog={<Fork {...props} />}>
            Fork
          </DialogButton>
        </>
      )}
      {state !== "pending" && (
        <DialogButton icon={RotateCw} refusal={refusal} dialog={<Restart {...props} />}>
          Restart
        </DialogButton>
      )}
      <DialogButton look="danger" icon={Trash2} refusal={refusal} dialog={<Delete {...props} />}>
        Delete
      </DialogButton>
    </>
  );
}
