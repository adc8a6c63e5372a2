import { ChevronRight, Download, EyeOff, FileDiff, FolderSearch, RefreshCw } from "lucide-react";
import { useMemo, useState } from "react";
import type { Change } from "sandmesh";

import { useAddress } from "../components/address";
import { Button } from "../components/Button";
import { download } from "../components/download";
import { SearchBox } from "../components/fields";
import { Card, Empty } from "../components/layout";
import { Loaded } from "../components/Loaded";
import { Notice } from "../components/Notice";
import { Paged } from "../components/paging";
import { Badge, Code } from "../components/values";
import { OnRequest } from "../sandboxes/OnRequest";
import { type SandboxProps, nameOf } from "../sandboxes/parts";
import { useRead } from "../server/context";
import { count, sentence } from "../text/format";
import { shorten, visible } from "../text/visible";
import { Diff, parseDiff } from "./Diff";

const TONES = { added: "good", modified: "info", deleted: "bad" } as const;
// The others open on a click, which bounds what a page draws.
const OPEN_AT_FIRST = 5;
const MAX_SNAPSHOTS = 100;

function ChangedFile({ change, startsOpen }: { change: Change; startsOpen: boolean }) {
  const [isOpen, setOpen] = useState(startsOpen);
  const lines = useMemo(() => parseDiff(change.diff), [change]);
  const counted = (kind: string) =>
    lines.filter((line) => line.kind === kind).length.toLocaleString("en");
  const note = change.note || (lines.length ? "" : change.aspects.join(", "));
  const heading = (
    <>
      <ChevronRight />
      <span className="stack tight">
        <Code>
          {(change.escapedPath || change.path) + (change.type === "directory" ? "/" : "")}
        </Code>
        {note && <span className="muted small">{visible(shorten(note, 500))}</span>}
      </span>
      {lines.length > 0 && (
        <span className="mono nowrap">
          <span className="added-count">+{counted("added")}</span>{" "}
          <span className="deleted-count">−{counted("deleted")}</span>
        </span>
      )}
      <Badge tone={TONES[change.kind]}>{sentence(change.kind)}</Badge>
    </>
  );
  return (
    <li className="change">
      {lines.length ? (
        <button className="change-heading" aria-expanded={isOpen} onClick={() => setOpen(!isOpen)}>
          {heading}
        </button>
      ) : (
        <div className="change-heading">{heading}</div>
      )}
      {isOpen && lines.length > 0 && <Diff lines={lines} />}
    </li>
  );
}

function ChangedFiles({ changes }: { changes: Change[] }) {
  const open = changes.filter(({ diff }) => diff).slice(0, OPEN_AT_FIRST);
  return (
    <ul>
      {changes.map((change) => (
        <ChangedFile
          key={change.escapedPath || change.path}
          change={change}
          startsOpen={open.includes(change)}
        />
      ))}
    </ul>
  );
}

function Comparison({ box }: SandboxProps) {
  const address = useAddress();
  const [since, path, exclude] = [
    address.get("since"),
    address.get("path"),
    address.get("exclude"),
  ];
  const snapshots = useRead(["snapshots", box.id, "choices"], (client, signal) =>
    client.snapshots.page({ sandboxId: box.id, pageSize: MAX_SNAPSHOTS, signal }),
  ).data?.items;
  const query = useRead(
    ["changes", box.id, since, path, exclude],
    (_, signal) =>
      box.changes({
        since: since || undefined,
        paths: path ? [path] : [],
        exclude: exclude.split(/[\s,]+/).filter(Boolean),
        diff: true,
        signal,
      }),
    { once: true },
  );
  const found = query.data;
  const actions = (
    <>
      <Button
        icon={RefreshCw}
        label="Compare again"
        busy={query.isFetching}
        onClick={() => query.refetch()}
      />
      {found?.diff && (
        <Button icon={Download} onClick={() => download(`${box.id}.patch`, [found.diff])}>
          Download patch
        </Button>
      )}
    </>
  );
  return (
    <>
      <div className="row">
        <select
          className="input"
          aria-label="Compare with"
          value={since}
          onChange={(event) => address.set({ since: event.target.value })}
        >
          <option value="">Since its template</option>
          {since && !snapshots?.some(({ id }) => id === since) && (
            <option value={since}>Since {visible(since)}</option>
          )}
          {snapshots?.map((snapshot) => (
            <option key={snapshot.id} value={snapshot.id}>
              Since {nameOf(snapshot)}
            </option>
          ))}
        </select>
        <SearchBox
          label="Only in this folder"
          icon={FolderSearch}
          value={path}
          onSearch={(text) => address.set({ path: text })}
        />
        <SearchBox
          label="Leave out"
          placeholder="Leave out, as .git *.pyc"
          icon={EyeOff}
          value={exclude}
          onSearch={(text) => address.set({ exclude: text })}
        />
      </div>
      {found?.truncated && (
        <Notice tone="warn" title="This list is not complete">
          {found.unflushed
            ? "The guest did not flush its latest writes. Compare again."
            : "There are too many changes. Name a folder, or leave some out."}
        </Notice>
      )}
      <Card title={found ? count(found.changes.length, "change") : "Changes"} actions={actions}>
        <Loaded
          query={query}
          waiting="Comparing clones of its disk in another VM. The first time takes longest."
        >
          {({ changes }) =>
            changes.length ? (
              <Paged key={query.dataUpdatedAt} rows={changes}>
                {(page) => <ChangedFiles changes={page} />}
              </Paged>
            ) : (
              <Empty icon={FileDiff} title="Nothing differs">
                No file here was added, modified or deleted.
              </Empty>
            )
          }
        </Loaded>
      </Card>
    </>
  );
}

/** What differs on the disk. Each comparison starts a VM, so it is made only on request. */
export function Changes(props: SandboxProps) {
  const effect = "A comparison starts another VM, and pauses a running sandbox for a moment.";
  return (
    <OnRequest action="Compare" effect={effect}>
      <Comparison {...props} />
    </OnRequest>
  );
}
