import type { QueryClient } from "@tanstack/react-query";
import type { Client } from "sandmesh";

import { pace, pause, shown } from "./attention";
import { Lease } from "./lease";

// A busy project has many events a second. They share one refresh.
const REFRESH_MS = 1000;
const RETRY_MS = 2000;
// In place of a sandbox's id: events may have been missed.
const ANY = "";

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
      await queries.invalidateQueries({
        predicate: ({ queryKey: [kind, id] }) =>
          kind === "sandboxes" || (kind === "sandbox" && (ids.has(ANY) || ids.has(id as string))),
        refetchType: shown.get() ? "active" : "none",
      });
      await pause(pace(REFRESH_MS), signal);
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
