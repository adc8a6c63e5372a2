import { File, FileSymlink, Folder as FolderIcon, FolderOpen, Trash2 } from "lucide-react";
import type { FileInfo, Page } from "sandmesh";
import { Link } from "wouter";

import { DialogButton, FormDialog } from "../components/Dialog";
import { Empty } from "../components/layout";
import { Pager } from "../components/paging";
import { type Column, Table } from "../components/Table";
import { Ago, Code } from "../components/values";
import { bytes } from "../text/format";
import { shorten, visible } from "../text/visible";
import { type Place, linkTo } from "./place";
import { DownloadFile } from "./transfers";

function Name({ place, file }: { place: Place; file: FileInfo }) {
  const Icon =
    file.type === "directory" ? FolderIcon : file.type === "symlink" ? FileSymlink : File;
  return (
    <div className="named">
      <Icon />
      <span>
        <Link href={linkTo(place, file.path)}>
          <Code>{file.name}</Code>
        </Link>
        {file.linkTarget && (
          <span className="muted">
            {" "}
            → <Code>{shorten(file.linkTarget, 200)}</Code>
          </span>
        )}
      </span>
    </div>
  );
}

function Remove({ place: { box, user, reload }, file }: { place: Place; file: FileInfo }) {
  const recursive = file.type === "directory";
  const remove = () => box.files.remove(file.path, { recursive, user }).then(reload);
  return (
    <FormDialog
      title={recursive ? "Delete this folder, with all that is in it?" : "Delete this file?"}
      action="Delete"
      destroys
      onSubmit={remove}
    >
      <pre className="exact">{visible(file.path)}</pre>
      <p>This cannot be undone.</p>
    </FormDialog>
  );
}

export function Folder({ place, listing }: { place: Place; listing: Page<FileInfo> }) {
  const columns: Column<FileInfo>[] = [
    { name: "Name", kind: "main", cell: (file) => <Name place={place} file={file} /> },
    {
      name: "Size",
      kind: "number",
      plain: true,
      cell: (file) => file.type === "file" && bytes(file.size),
    },
    {
      name: "Owner",
      plain: true,
      cell: (file) => (
        <span className="muted">{visible(shorten(file.owner || String(file.uid), 20))}</span>
      ),
    },
    {
      name: "Mode",
      plain: true,
      cell: (file) => <code className="muted">{file.mode.toString(8).padStart(4, "0")}</code>,
    },
    {
      name: "Modified",
      plain: true,
      cell: (file) => (
        <span className="muted">
          <Ago time={file.modifyTime} />
        </span>
      ),
    },
    {
      name: "Actions",
      kind: "actions",
      cell: (file) => (
        <>
          <DownloadFile place={place} file={file} />
          <DialogButton
            look="quiet"
            icon={Trash2}
            label={`Delete ${visible(file.name)}`}
            dialog={<Remove place={place} file={file} />}
          />
        </>
      ),
    },
  ];
  const empty = (
    <Empty icon={FolderOpen} title="This folder is empty">
      Upload puts files from your computer here.
    </Empty>
  );
  return (
    <>
      {/* Names that are not UTF-8 can read alike, so the place in the list is part of the key. */}
      <Table
        label="Files"
        rows={listing.items}
        columns={columns}
        keyOf={(file, index) => `${index}${file.path}`}
        empty={empty}
      />
      <Pager next={listing.nextPageToken} />
    </>
  );
}
