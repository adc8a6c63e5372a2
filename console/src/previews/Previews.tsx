import { AppWindow, ExternalLink, Plus } from "lucide-react";
import { useState } from "react";
import type { Preview } from "sandmesh";

import { DialogButton, FormDialog } from "../components/Dialog";
import { CheckField, TextField } from "../components/fields";
import { Card, Empty } from "../components/layout";
import { Loaded } from "../components/Loaded";
import type { Column } from "../components/Table";
import { PagedTable } from "../components/pagedTables";
import { Ago, Badge } from "../components/values";
import type { SandboxProps } from "../sandboxes/parts";
import { useChange, useRead } from "../server/context";
import type { FormValues } from "../text/formValues";

export function Previews({ box, info }: SandboxProps) {
  const key = ["previews", box.id];
  const query = useRead(key, (_, signal) => box.previews({ signal }));
  const change = useChange(...key);
  // By session: a private preview's first link, which has its ticket and works once.
  const [unused, setUnused] = useState<Record<string, string | undefined>>({});

  async function create(values: FormValues) {
    const options = { path: values.optional("path"), public: values.checked("public") };
    const { sessionId, url } = await change(box.preview(values.number("port") ?? 0, options));
    setUnused((links) => ({ ...links, [sessionId]: url }));
  }

  function open(preview: Preview) {
    const forget = () => setUnused((links) => ({ ...links, [preview.sessionId]: undefined }));
    // After the browser has read the link.
    const used = () => void (preview.public || setTimeout(forget));
    return (
      <a
        className="button"
        href={unused[preview.sessionId] ?? (preview.url || preview.origin)}
        target="_blank"
        rel="noopener noreferrer"
        onClick={used}
        onAuxClick={(event) => event.button === 1 && used()}
      >
        <ExternalLink />
        {info.state === "running" ? "Open" : "Wake and open"}
      </a>
    );
  }

  const revoke = (preview: Preview) => (
    <FormDialog
      title={`Revoke this preview of port ${preview.port}?`}
      action="Revoke"
      destroys
      onSubmit={() => change(box.revokePreview(preview))}
    >
      <p>Its address stops working for everyone, and its connections close.</p>
    </FormDialog>
  );
  const form = (
    <FormDialog title="New preview" action="Create" onSubmit={create}>
      <div className="fields">
        <TextField
          label="Port"
          name="port"
          type="number"
          min={1}
          max={65535}
          placeholder="8000"
          required
        />
        <TextField label="First page" name="path" placeholder="/" mono />
      </div>
      <CheckField
        label="Public."
        name="public"
        hint="Anyone with the address can open it, and the sandbox can send them anything that it holds."
      />
    </FormDialog>
  );
  const columns: Column<Preview>[] = [
    {
      name: "Preview",
      kind: "main",
      cell: ({ port, origin }) => (
        <>
          <strong>Port {port}</strong>
          <div className="identifier">{origin}</div>
        </>
      ),
    },
    {
      name: "Access",
      plain: true,
      cell: (preview) => (
        <Badge tone={preview.public ? "warn" : "plain"}>
          {preview.public ? "Public" : "Private"}
        </Badge>
      ),
    },
    { name: "Expires", cell: (preview) => <Ago time={preview.expireTime} /> },
    {
      name: "Actions",
      kind: "actions",
      cell: (preview) => (
        <>
          {open(preview)}
          <DialogButton look="danger" dialog={revoke(preview)}>
            Revoke
          </DialogButton>
        </>
      ),
    },
  ];
  const empty = (
    <Empty icon={AppWindow} title="No previews">
      A preview opens a web server in this sandbox in a new tab, whatever its network policy.
    </Empty>
  );
  return (
    <Card
      title="Previews"
      actions={
        <DialogButton look="primary" icon={Plus} dialog={form}>
          New preview
        </DialogButton>
      }
    >
      <Loaded query={query}>
        {(previews) => (
          <>
            <PagedTable
              label="Previews"
              rows={previews.toReversed()}
              columns={columns}
              keyOf={({ sessionId }) => sessionId}
              empty={empty}
            />
            {previews.some((preview) => !preview.public) && (
              <p className="card-foot muted small">
                A private preview belongs to the first browser that opens its link. Opened again
                from here, it asks for one more click. For another browser, make another.
              </p>
            )}
          </>
        )}
      </Loaded>
    </Card>
  );
}
