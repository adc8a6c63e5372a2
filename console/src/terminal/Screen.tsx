import { useEffect, useEffectEvent, useRef, useState } from "react";
import type { Process } from "sandmesh";

import { Button } from "../components/Button";
import { Notice, messageOf } from "../components/Notice";
import { attach } from "./attach";

interface Props {
  process: Process;
  isNew: boolean;
  isRunning: boolean;
  onLeave: () => void;
  onEnd: () => void;
}

/** One process's terminal. */
export default function Screen(props: Props) {
  const parent = useRef<HTMLDivElement>(null);
  const [{ process, isNew }] = useState(props);
  const [error, setError] = useState<string>();
  const [retries, setRetries] = useState(0);
  const retry = () => {
    setError(undefined);
    setRetries(retries + 1);
  };
  const latest = useEffectEvent(() => props);
  useEffect(() => {
    const stop = new AbortController();
    attach({
      parent: parent.current as HTMLElement,
      process,
      isNew: isNew && !retries,
      isRunning: () => latest().isRunning,
      onLeave: () => latest().onLeave(),
      signal: stop.signal,
    }).then(
      () => stop.signal.aborted || latest().onEnd(),
      (cause: unknown) => setError(messageOf(cause)),
    );
    return () => stop.abort();
  }, [process, isNew, retries]);
  return (
    <>
      {error && (
        <Notice
          tone="bad"
          title="The terminal is cut off"
          action={<Button onClick={retry}>Try again</Button>}
        >
          {error}
        </Notice>
      )}
      <div className="screen terminal-screen">
        <div ref={parent} />
      </div>
    </>
  );
}
