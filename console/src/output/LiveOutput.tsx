import { Download } from "lucide-react";
import { useEffect, useEffectEvent, useState } from "react";

import { Button } from "../components/Button";
import { download } from "../components/download";
import { Notice, messageOf } from "../components/Notice";
import { Lease } from "../server/lease";
import { type Log, follow } from "./follow";
import { OutputView } from "./OutputView";
import { Tail } from "./tail";

interface Props {
  label: string;
  log: Log;
  /** Where to begin, to skip what would not be kept anyway. */
  offset?: number;
  /** The name of a lease under which to stream. Without one, it polls. */
  lease?: string;
  onEnd: () => void;
}

/** Shows the end of a log as it grows. It reads one log for as long as it is mounted. */
export function LiveOutput(props: Props) {
  const [retries, setRetries] = useState(0);
  return <Reading key={retries} {...props} onRetry={() => setRetries(retries + 1)} />;
}

function Reading({ label, onEnd, onRetry, ...given }: Props & { onRetry: () => void }) {
  const [{ log, offset = 0, lease }] = useState(given);
  const [tail] = useState(() => new Tail(offset > 0));
  const [end, setEnd] = useState<{ error?: string }>();
  const ended = useEffectEvent(onEnd);
  useEffect(() => {
    const stop = new AbortController();
    const { signal } = stop;
    follow(log, {
      offset,
      signal,
      lease: lease ? new Lease(lease, signal, { eager: true }) : undefined,
      onChunk: ({ data, stream }) => tail.add(data, stream === "stderr"),
    })
      .then(
        () => {
          if (signal.aborted) return;
          tail.flush();
          setEnd({});
          ended();
        },
        (error: unknown) => setEnd({ error: messageOf(error) }),
      )
      .finally(() => stop.abort());
    return () => stop.abort();
  }, [log, offset, lease, tail]);
  return (
    <>
      {end?.error && (
        <Notice
          tone="bad"
          title="The rest could not be read"
          action={<Button onClick={onRetry}>Try again</Button>}
        >
          {end.error}
        </Notice>
      )}
      <OutputView label={label} tail={tail} placeholder={end ? "No output." : "No output yet."} />
    </>
  );
}

/** Saves all that the server keeps of a log. */
export function DownloadLog({ name, log }: { name: string; log: Log }) {
  async function* bytes() {
    for await (const { data } of log.read(0, false, new AbortController().signal)) yield data;
  }
  return (
    <Button icon={Download} onClick={() => download(name, bytes())}>
      Download
    </Button>
  );
}
