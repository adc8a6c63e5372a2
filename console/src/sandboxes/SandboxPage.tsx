import { Box } from "lucide-react";
import { type ComponentType, useMemo } from "react";
import { NotFoundError, type SandboxInfo } from "sandmesh";
import { Link, Redirect } from "wouter";
import { useSearch } from "wouter/use-browser-location";

import { Changes } from "../changes/Changes";
import { CommandPage } from "../commands/CommandPage";
import { Commands } from "../commands/Commands";
import { Card, Empty, Page } from "../components/layout";
import { Loaded } from "../components/Loaded";
import { Notice, messageOf } from "../components/Notice";
import { Files } from "../files/Files";
import { Network } from "../network/Network";
import { Previews } from "../previews/Previews";
import { useRead, useServer } from "../server/context";
import { type Need, Needs } from "../server/permissions";
import { Snapshots } from "../snapshots/Snapshots";
import { Terminals } from "../terminal/Terminals";
import { sentence } from "../text/format";
import { visible } from "../text/visible";
import { Lifecycle } from "./Lifecycle";
import { noteRequest } from "./OnRequest";
import { Overview } from "./Overview";
import { type SandboxProps, StateBadge, nameOf, sizeOf } from "./parts";

const TABS: [name: string, need: Need, content: ComponentType<SandboxProps>][] = [
  ["overview", "read", Overview],
  ["terminal", "exec", Terminals],
  ["commands", "read", Commands],
  ["files", "exec", Files],
  ["changes", "exec", Changes],
  ["network", "read", Network],
  ["previews", "exec", Previews],
  ["snapshots", "read", Snapshots],
];
const BACK = { href: "/sandboxes", name: "Sandboxes" };
// Events keep the state current. A change of its settings has none.
const POLL_MS = 60_000;

type Props = {
  id: string;
  tab?: string;
  item?: string;
};

function Trouble({ info }: { info: SandboxInfo }) {
  if (info.state === "failed") {
    return (
      <Notice
        tone="bad"
        title={`This sandbox failed: ${info.failure?.reason ?? "no cause is known"}`}
      >
        {messageOf(info.failure ?? "")}
        <p className="muted">
          A restart boots the disk that it kept. A rollback returns it to a snapshot.
        </p>
      </Notice>
    );
  }
  if (info.pauseCause !== "disk_full") return null;
  return (
    <Notice tone="warn" title="Its worker is short of disk">
      It is paused, and goes on by itself when there is room.
    </Notice>
  );
}

function Found({ id, tab = "overview", item, info }: Props & { info: SandboxInfo }) {
  const { client } = useServer();
  const box = useMemo(() => client.sandbox(id), [client, id]);
  const [, need, Content] = TABS.find(([name]) => name === tab) ?? [];
  if (!need || !Content) return <Redirect to={`/sandboxes/${id}`} replace />;
  return (
    <Page
      title={nameOf(info)}
      back={BACK}
      badge={<StateBadge state={info.state} />}
      about={`${visible(info.template)} · ${sizeOf(info.resources)}`}
      actions={<Lifecycle box={box} info={info} />}
    >
      <Trouble info={info} />
      <nav className="tabs" aria-label="Sandbox">
        {TABS.map(([name]) => (
          <Link
            key={name}
            ref={name === tab ? bringIntoView : undefined}
            href={`/sandboxes/${id}${name === "overview" ? "" : `/${name}`}`}
            aria-current={name === tab ? "page" : undefined}
            onClick={noteRequest}
          >
            {sentence(name)}
          </Link>
        ))}
      </nav>
      <Needs need={need}>
        {tab === "commands" && item ? (
          <CommandPage key={item} box={box} info={info} processId={item} />
        ) : (
          <Content box={box} info={info} />
        )}
      </Needs>
    </Page>
  );
}

/** On a phone the tabs scroll sideways. */
function bringIntoView(link: HTMLAnchorElement | null) {
  const tabs = link?.parentElement;
  if (!tabs) return;
  const observer = new ResizeObserver(() =>
    tabs.scrollTo({ left: link.offsetLeft - innerWidth / 2 + link.offsetWidth / 2 }),
  );
  observer.observe(tabs);
  return () => observer.disconnect();
}

export function SandboxPage(props: Props) {
  const { id, tab, item } = props;
  const search = useSearch();
  const query = useRead(
    ["sandbox", id],
    async (client, signal) => (await client.get(id, { signal })).info,
    { pollMs: POLL_MS },
  );
  if (query.error instanceof NotFoundError) {
    const report = (
      <Link className="button" href={`/reports/${encodeURIComponent(id)}`}>
        Read its report
      </Link>
    );
    return (
      <Page title={nameOf(query.data ?? { alias: "", id })} back={BACK}>
        <Card>
          <Empty icon={Box} title="There is no such sandbox" action={report}>
            If it was deleted, its report has what it ran and reached.
          </Empty>
        </Card>
      </Page>
    );
  }
  // An alias may come to mean another sandbox, so the address takes the id.
  if (query.data && query.data.id !== id) {
    return (
      <Redirect
        to={["/sandboxes", query.data.id, tab, item].filter(Boolean).join("/") + search}
        replace
      />
    );
  }
  return (
    <div className="stack">
      <Loaded query={query}>{(info) => <Found {...props} info={info} />}</Loaded>
    </div>
  );
}
