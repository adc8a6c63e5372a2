import { Plus, CircleStop, SquareTerminal } from "lucide-react";
import { type ReactNode, Suspense, lazy, useRef, useState } from "react";
import { Link, Redirect } from "wouter";

import { Kill, useProcess } from "../commands/CommandPage";
import { CommandSummary, OutcomeBadge, TERMINAL_TAG } from "../commands/parts";
import { useAddress } from "../components/address";
import { Button } from "../components/Button";
import { DialogButton } from "../components/Dialog";
import { Card, Empty } from "../components/layout";
import { Loaded, Loading } from "../components/Loaded";
import { Notice } from "../components/Notice";
import { Moment } from "../components/values";
import { type SandboxProps, WakeButton } from "../sandboxes/parts";
import { useChange, useRead } from "../server/context";

// In the same file as the rest, which an upgrade cannot take away, but run only on first use.
const Screen = lazy(() => import("./Screen"));
const SHELL = ["/bin/sh", "-c", "[ -x /bin/bash ] && exec /bin/bash; exec /bin/sh"];
const ENV = { TERM: "xterm-256color", COLORTERM: "truecolor" };

interface OpenProps extends SandboxProps {
  processId: string;
  isNew: boolean;
  another: ReactNode;
}

function Open({ processId, isNew, another, ...props }: OpenProps) {
  const { box, info } = props;
  const query = useProcess(props, processId);
  const controls = useRef<HTMLDivElement>(null);
  const isParked = info.state === "paused" || info.state === "suspended";
  return (
    <Loaded query={query}>
      {(process) => {
        const { outcome, startTime, terminal } = process.info;
        if (!terminal)
          return <Redirect to={`/sandboxes/${box.id}/commands/${process.id}`} replace />;
        const heading = (
          <div className="row muted">
            <OutcomeBadge outcome={outcome} />
            <Moment time={startTime} />
            <span className="small keyboard-hint">
              <kbd>F6</kbd> leaves the terminal
            </span>
          </div>
        );
        const actions = (
          <div ref={controls} className="row">
            {another}
            {!outcome && (
              <DialogButton
                look="danger"
                icon={CircleStop}
                dialog={<Kill process={process} action="End" isParked={isParked} />}
              >
                End
              </DialogButton>
            )}
          </div>
        );
        return (
          <>
            {isParked && !outcome && (
              <Notice tone="warn" action={<WakeButton box={box} />}>
                This sandbox is {info.state}. Its terminal goes on when it wakes.
              </Notice>
            )}
            <Card heading={heading} actions={actions}>
              {process.info.argv.join("\0") !== SHELL.join("\0") && (
                <div className="command-line">
                  <CommandSummary command={process.info} />
                </div>
              )}
              <Suspense fallback={<Loading />}>
                <Screen
                  process={process}
                  isNew={isNew}
                  isRunning={info.state === "running"}
                  onLeave={() =>
                    controls.current?.querySelector<HTMLElement>("button:last-child")?.focus()
                  }
                  onEnd={() => void query.refetch()}
                />
              </Suspense>
            </Card>
          </>
        );
      }}
    </Loaded>
  );
}

function Running({ box }: SandboxProps) {
  const query = useRead(["sandbox", box.id, "terminals"], async (_, signal) => {
    const running = await box.processes({ runningOnly: true, newestFirst: true, signal });
    return running.map(({ info }) => info).filter(({ terminal }) => terminal);
  });
  if (!query.data?.length) return null;
  return (
    <Card title="Terminals that are running">
      <ul className="list">
        {query.data.map((process) => (
          <li key={process.id}>
            <Link href={`/sandboxes/${box.id}/terminal?process=${process.id}`}>
              <CommandSummary command={process} />
            </Link>
            <Moment time={process.startTime} />
          </li>
        ))}
      </ul>
    </Card>
  );
}

/** The terminal that the address names, or else a choice of one. */
export function Terminals(props: SandboxProps) {
  const { box, info } = props;
  const address = useAddress();
  const change = useChange("sandbox", box.id);
  const processId = address.get("process");
  const [started, setStarted] = useState<string>();
  const [shownId, setShownId] = useState(processId);
  if (shownId !== processId) {
    // On a return to a terminal, what it wrote is old.
    if (shownId === started) setStarted(undefined);
    setShownId(processId);
  }

  async function start() {
    const here = location.pathname;
    const { id } = await change(box.start(SHELL, { pty: true, env: ENV, tag: TERMINAL_TAG }));
    setStarted(id);
    if (location.pathname === here) address.set({ process: id });
  }

  const isParked = info.state === "paused" || info.state === "suspended";
  const refusal =
    info.state === "failed" ? "This sandbox has failed. Restart it first." : undefined;
  if (processId) {
    const another = (
      <Button icon={Plus} refusal={refusal} onClick={start}>
        {isParked ? "Wake and start another" : "New terminal"}
      </Button>
    );
    return (
      <Open
        key={processId}
        {...props}
        processId={processId}
        isNew={processId === started}
        another={another}
      />
    );
  }
  const button = (
    <Button look="primary" refusal={refusal} onClick={start}>
      {isParked ? "Wake and start a terminal" : "Start a terminal"}
    </Button>
  );
  return (
    <>
      <Card>
        <Empty icon={SquareTerminal} title="A shell in this sandbox" action={button}>
          It keeps running when you leave, and its address brings you back to it.
        </Empty>
      </Card>
      <Running {...props} />
    </>
  );
}
