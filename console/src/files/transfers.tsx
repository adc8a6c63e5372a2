import { Download, Upload as UploadIcon } from "lucide-react";
import { useRef, useState } from "react";
import { ConflictError, type FileInfo } from "sandmesh";

import { Button } from "../components/Button";
import { FormDialog, useOpenDialog } from "../components/Dialog";
import { download } from "../components/download";
import { messageOf } from "../components/Notice";
import { toast } from "../components/Toasts";
import { bytes, count } from "../text/format";
import { visible } from "../text/visible";
import type { Place } from "./place";

// The guest chooses how much it sends, and the browser holds it all before it saves it.
const MAX_DOWNLOAD_BYTES = 1 << 30;

async function* bounded(chunks: AsyncIterable<Uint8Array>, claimed: number) {
  const refuseOver = (size: number) => {
    if (size <= MAX_DOWNLOAD_BYTES) return;
    throw new Error(
      `The console downloads at most ${bytes(MAX_DOWNLOAD_BYTES)}. Use “sandmesh cp” for this.`,
    );
  };
  refuseOver(claimed);
  let size = 0;
  for await (const chunk of chunks) {
    refuseOver((size += chunk.length));
    yield chunk;
  }
}

/** Saves a file, or a folder as a tar archive. */
export function DownloadFile({
  place: { box, user },
  file,
  named,
}: {
  place: Place;
  file: FileInfo;
  named?: boolean;
}) {
  if (file.type !== "file" && file.type !== "directory") return null;
  const save = () =>
    file.type === "file"
      ? download(file.name, bounded(box.files.stream(file.path, { user }), file.size))
      : download(
          `${file.name || "root"}.tar`,
          bounded(box.files.streamArchive(file.path, { user }), 0),
        );
  if (named)
    return (
      <Button icon={Download} onClick={save}>
        Download
      </Button>
    );
  return (
    <Button look="quiet" icon={Download} label={`Download ${visible(file.name)}`} onClick={save} />
  );
}

/** Uploads files into a folder, and asks before it replaces any. */
export function Upload({ place: { box, user, reload }, folder }: { place: Place; folder: string }) {
  const chooser = useRef<HTMLInputElement>(null);
  const openDialog = useOpenDialog();
  const [busy, setBusy] = useState(false);
  const pathOf = (file: File) => `${folder.replace(/\/$/, "")}/${file.name}`;
  const write = (file: File, exclusive: boolean) =>
    box.files.write(pathOf(file), file, { user, exclusive });

  async function replace(files: File[]) {
    for (const file of files) await write(file, false);
    await reload();
  }

  async function upload(files: File[]) {
    const existing: File[] = [];
    let written = 0;
    setBusy(true);
    for (const file of files) {
      try {
        await write(file, true);
        written += 1;
      } catch (error) {
        if (error instanceof ConflictError) existing.push(file);
        else toast(`${visible(file.name)} was not uploaded: ${messageOf(error)}`, "bad");
      }
    }
    setBusy(false);
    if (written) toast(`Uploaded ${count(written, "file")}.`);
    if (existing.length && !chooser.current) {
      // A question now would seem to be about the screen that has taken this one's place.
      const names = existing.map(({ name }) => visible(name)).join(", ");
      toast(`Not uploaded, since the sandbox already has them: ${names}`, "bad");
    } else if (existing.length) {
      openDialog(
        <FormDialog
          title={`Replace ${count(existing.length, "file")}?`}
          action="Replace"
          destroys
          onSubmit={() => replace(existing)}
        >
          <pre className="exact">{existing.map((file) => visible(pathOf(file))).join("\n")}</pre>
          <p>
            What the sandbox has under {existing.length > 1 ? "these names" : "this name"} is lost.
          </p>
        </FormDialog>,
      );
    }
    if (written) await reload();
  }

  return (
    <>
      <Button look="primary" icon={UploadIcon} busy={busy} onClick={() => chooser.current?.click()}>
        Upload
      </Button>
      <input
        ref={chooser}
        type="file"
        multiple
        hidden
        onChange={({ target }) => {
          void upload([...(target.files ?? [])]);
          target.value = "";
        }}
      />
    </>
  );
}
