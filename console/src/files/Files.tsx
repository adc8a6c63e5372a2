import { ChevronRight, Moon, RefreshCw } from "lucide-react";
import { Fragment } from "react";
import { type FileInfo, type Page, type Sandbox, StateError } from "sandmesh";
import { Link } from "wouter";

import { useAddress } from "../components/address";
import { Button } from "../components/Button";
import { Segments } from "../components/fields";
import { Card, Empty } from "../components/layout";
import { Loaded } from "../components/Loaded";
import { usePage } from "../components/paging";
import { Code } from "../components/values";
import { OnRequest, noteRequest } from "../sandboxes/OnRequest";
import { type SandboxProps, WakeButton } from "../sandboxes/parts";
import { useRead } from "../server/context";
import { shorten, visible } from "../text/visible";
import { FileContent, PREVIEW_BYTES } from "./FileContent";
import { Folder } from "./Folder";
import { type Place, linkTo } from "./place";
import { DownloadFile, Upload } from "./transfers";

const FILES_A_PAGE = 100;
const USERS = [
  { value: "", name: "User" },
  { value: "root", name: "Root" },
];
// A path may have 2,000 parts.
const MAX_CRUMBS = 12;
const MAX_QUOTED_PATH = 200;

type Opened = { file: FileInfo; listing?: Page<FileInfo>; content?: Uint8Array };

async function open(
  box: Sandbox,
  path: string,
  options: { user?: string; pageSize: number; pageToken: string; signal: AbortSignal },
): Promise<Opened> {
  const { user, signal } = options;
  // Any call on files would wake it, and the page may not have heard yet that it is parked.
  const state = await box.state({ signal });
  if (state !== "running") throw new StateError(`the sandbox is ${state}`);
  const file = await box.files.stat(path || ".", { user, signal });
  if (file.type === "directory") return { file, listing: await box.files.page(file.path, options) };
  if (file.type !== "file") return { file };
  const range = { length: PREVIEW_BYTES, maxBytes: PREVIEW_BYTES, user, signal };
  return { file, content: await box.files.read(file.path, range) };
}

function Crumbs({ place, path }: { place: Place; path: string }) {
  const names = path.split("/").filter((name) => name && name !== ".");
  const crumbs = names.map((name, index) => ({ name, upTo: index + 1 })).slice(-MAX_CRUMBS);
  return (
    <nav className="path" aria-label="Path">
      <Link href={linkTo(place, "/")} aria-label="The root folder">
        <Code>/</Code>
      </Link>
      {names.length > MAX_CRUMBS && (
        <>
          <ChevronRight />
          <span title={visible(path)}>…</span>
        </>
      )}
      {crumbs.map(({ name, upTo }) => (
        <Fragment key={upTo}>
          <ChevronRight />
          <Link
            href={linkTo(place, `/${names.slice(0, upTo).join("/")}`)}
            aria-current={upTo === names.length ? "page" : undefined}
          >
            <Code>{name}</Code>
          </Link>
        </Fragment>
      ))}
    </nav>
  );
}

function Browser({ box }: { box: Sandbox }) {
  const address = useAddress();
  const [path, user] = [address.get("path"), address.get("user") === "root" ? "root" : undefined];
  const page = usePage(FILES_A_PAGE);
  const query = useRead(
    ["files", box.id, path, user, page],
    (_, signal) => open(box, path, { ...page, user, signal }),
    { once: true },
  );
  const place: Place = { box, user, reload: () => query.refetch() };
  const file = query.data?.file;
  const actions = (
    <>
      <Segments
        label="Act as"
        value={user ?? ""}
        options={USERS}
        onChange={(value) => address.set({ user: value })}
      />
      <Button icon={RefreshCw} label="Refresh" onClick={place.reload} />
      {file && <DownloadFile place={place} file={file} named />}
      {file?.type === "directory" && <Upload place={place} folder={file.path} />}
    </>
  );
  return (
    <Card heading={<Crumbs place={place} path={file?.path ?? path} />} actions={actions}>
      <Loaded query={query}>
        {({ file, listing, content }) =>
          listing ? (
            <Folder place={place} listing={listing} />
          ) : (
            <FileContent file={file} content={content} />
          )
        }
      </Loaded>
    </Card>
  );
}

export function Files({ box, info: { state } }: SandboxProps) {
  const address = useAddress();
  if (state === "running") {
    const path = visible(shorten(address.get("path"), MAX_QUOTED_PATH)) || "its working folder";
    const who = address.get("user") === "root" ? " as root" : "";
    return (
      <OnRequest action="Open" effect={`Opening ${path} starts a process in the sandbox${who}.`}>
        <Browser box={box} />
      </OnRequest>
    );
  }
  const isParked = state === "paused" || state === "suspended";
  return (
    <Card>
      <Empty
        icon={Moon}
        title={`This sandbox is ${state}`}
        action={isParked && <WakeButton box={box} />}
      >
        Its files can be read only while it runs.{" "}
        <Link href={`/sandboxes/${box.id}/changes`} onClick={noteRequest}>
          Its changes
        </Link>{" "}
        can be read as it is.
      </Empty>
    </Card>
  );
}
