import { Camera, Trash2, Undo2 } from "lucide-react";
import type { Snapshot } from "sandmesh";
import { Link } from "wouter";

import { DialogButton, FormDialog } from "../components/Dialog";
import { CheckField, TextField } from "../components/fields";
import { Card, Empty } from "../components/layout";
import { Loaded } from "../components/Loaded";
import { usePage } from "../components/paging";
import type { Column } from "../components/Table";
import { TablePage } from "../components/pagedTables";
import { toast } from "../components/Toasts";
import { Ago } from "../components/values";
import { CreateSandbox } from "../sandboxes/CreateSandbox";
import { noteRequest } from "../sandboxes/OnRequest";
import { NameCell, type SandboxProps, nameOf } from "../sandboxes/parts";
import { useChange, useRead, useServer } from "../server/context";
import { useRefusal } from "../server/permissions";
import { bytes } from "../text/format";
import type { FormValues } from "../text/formValues";

function Actions({ box, info, snapshot }: SandboxProps & { snapshot: Snapshot }) {
  const { client } = useServer();
  const refusal = useRefusal("write");
  const change = useChange("snapshots");
  const name = nameOf(snapshot);
  const rollBack = () =>
    box.rollback(snapshot).then(() => toast(`Rolled ${nameOf(info)} back to ${name}.`));
  const rollback = (
    <FormDialog title={`Roll back to ${name}?`} action="Roll back" destroys onSubmit={rollBack}>
      <p>
        The sandbox gets this snapshot’s files, memory and commands, and runs. All that it has done
        since is lost, unless you take another snapshot first.
      </p>
    </FormDialog>
  );
  const removal = (
    <FormDialog
      title={`Delete ${name}?`}
      action="Delete"
      destroys
      onSubmit={() => change(client.snapshots.delete(snapshot.id))}
    >
      <p>
        Nothing can start from it or roll back to it again. Sandboxes that already did are
        unaffected.
      </p>
    </FormDialog>
  );
  const noRollback = snapshot.diskOnly ? "A rollback needs a snapshot with memory." : undefined;
  return (
    <>
      <DialogButton icon={Undo2} refusal={refusal ?? noRollback} dialog={rollback}>
        Roll back
      </DialogButton>
      <Link
        className="button"
        href={`/sandboxes/${box.id}/changes?since=${snapshot.id}`}
        onClick={noteRequest}
      >
        Changes since
      </Link>
      <DialogButton refusal={refusal} dialog={<CreateSandbox snapshot={snapshot} />}>
        New sandbox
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

export function Snapshots(props: SandboxProps) {
  const { box } = props;
  const page = usePage();
  const query = useRead(["snapshots", box.id, page], (client, signal) =>
    client.snapshots.page({ sandboxId: box.id, ...page, signal }),
  );
  const change = useChange("snapshots");
  const take = (values: FormValues) =>
    change(box.snapshot({ alias: values.optional("alias"), diskOnly: values.checked("diskOnly") }));
  const form = (
    <FormDialog title="Take a snapshot" action="Take snapshot" onSubmit={take}>
      <TextField label="Alias" name="alias" placeholder="Optional" />
      <CheckField
        label="The disk alone."
        name="diskOnly"
        hint="It is smaller. A new sandbox can boot it, but no rollback can use it."
      />
    </FormDialog>
  );
  const columns: Column<Snapshot>[] = [
    { name: "Snapshot", kind: "main", cell: ({ alias, id }) => <NameCell alias={alias} id={id} /> },
    { name: "Holds", plain: true, cell: ({ diskOnly }) => (diskOnly ? "Disk" : "Disk, memory") },
    { name: "Size", kind: "number", plain: true, cell: ({ sizeBytes }) => bytes(sizeBytes) },
    { name: "Taken", cell: ({ createTime }) => <Ago time={createTime} /> },
    {
      name: "Actions",
      kind: "actions",
      cell: (snapshot) => <Actions {...props} snapshot={snapshot} />,
    },
  ];
  const empty = (
    <Empty icon={Camera} title="No snapshots">
      A snapshot saves files, memory and running commands, to roll back to or to start from.
    </Empty>
  );
  return (
    <Card
      title="Snapshots"
      actions={
        <DialogButton look="primary" icon={Camera} refusal={useRefusal("write")} dialog={form}>
          Take a snapshot
        </DialogButton>
      }
    >
      <Loaded query={query}>
        {(page) => (
          <TablePage
            label="Snapshots"
            page={page}
            columns={columns}
            keyOf={({ id }) => id}
            empty={empty}
          />
        )}
      </Loaded>
    </Card>
  );
}
