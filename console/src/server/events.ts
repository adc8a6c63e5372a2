import type { Query, QueryClient } from "@tanstack/react-query";
import type { Client } from "sandmesh";

import { pace, pause, returns, shown } from "./attention";
import { Lease } from "./lease";

// A busy project has many events a second. They share one refresh.
const REFRESH_MS = 1000;
// A read from a worker that is lost must not hold up the others.
const SLOW_READ_MS = 5000;
const RETRY_MS = 2000;
// In place of a sandbox's id: events may have been missed.
const ANY = "";
// The first words of the keys that any event makes stale, and of those that one sandbox's do.
const LISTS: unknown[] = ["sandboxes", "reports"];
const SINGLES: unknown[] = ["sandbox", "report", "snapshots"];

/** Refreshes what is shown of sandboxes as their states change. One tab listens for them all. */
export async function followEvents(client: Client, queries: QueryClient, signal: AbortSignal) {
  const relay = new BroadcastChannel("sandmesh.events");
  const lease = new Lease("events", signal, { eager: true });
  const changed = new Set<string>();
  let isResting = false;

  async function refresh(sandboxId: string) {
    changed.add(sandboxId);
    if (isResting) return;
    isResting = true;
    while (changed.size && !signal.aborted) {
      const ids = new Set(changed);
      changed.clear();
      const predicate = ({ queryKey: [kind, id] }: Query) =>
        LISTS.includes(kind) || (SINGLES.includes(kind) && (ids.has(ANY) || ids.has(id as string)));
      // A first read that is under way is not begun again, and may be from before the event.
      if (queries.isFetching({ predicate: (query) => predicate(query) && !query.state.data })) {
        for (const id of ids) changed.add(id);
      }
      const refetchType = shown.get() ? "active" : "none";
      const reading = queries.invalidateQueries({ predicate, refetchType });
      await Promise.race([reading, pause(SLOW_READ_MS, signal)]);
      await pause(pace(REFRESH_MS), signal, returns);
    }
    isResting = false;
  }

  function announce(sandboxId: string) {
    relay.postMessage(sandboxId);
    void refresh(sandboxId);
  }

  relay.onmessage = ({ data }: MessageEvent<string>) => void refresh(data);
  while (!signal.aborted) {
    if (!lease.held.get()) {
      await pause(Infinity, signal, lease.held);
      continue;
    }
    try {
      await lease.during(async (held) => {
        for await (const event of client.events({ signal: held, onAttach: () => announce(ANY) })) {
          announce(event.sandboxId);
        }
      });
    } catch {
      // The screens' own reads report what is wrong.
      await pause(RETRY_MS, signal);
    }
  }
  relay.close();
}
