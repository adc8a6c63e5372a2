import { QueryClient, QueryClientProvider, useQuery, useQueryClient } from "@tanstack/react-query";
import { type ReactNode, createContext, use, useEffect, useState } from "react";
import { type Client, UnavailableError } from "sandmesh";

import { clearToasts } from "../components/Toasts";
import { type Account, tokenOf } from "../login/current";
import { pace, returns } from "./attention";
import { followEvents } from "./events";
import { connect, outage } from "./outage";

interface Server {
  client: Client;
  account: Account;
}

const Context = createContext<Server | undefined>(undefined);

// Going back and forth between two screens asks nothing twice.
const FRESH_MS = 1000;

function newCache() {
  return new QueryClient({
    defaultOptions: {
      queries: {
        staleTime: FRESH_MS,
        // The gateway may be on this machine, whatever the browser thinks of the network.
        networkMode: "always",
        // A copy would lose the fields that the SDK keeps out of logs.
        structuralSharing: false,
        // The SDK has retried already. Only an outage is waited out for as long as it lasts.
        retry: (_, error) => error instanceof UnavailableError && outage.get() === location.origin,
        retryDelay: 1000,
      },
    },
  });
}

/** One person's client and cache. Give it their id as its key, so that nobody inherits them. */
export function ServerProvider({ account, children }: { account: Account; children: ReactNode }) {
  const [client] = useState(() => connect((refused) => tokenOf(account.id, refused !== undefined)));
  const [cache] = useState(newCache);
  const mayRead = account.scopes.includes("read");
  useEffect(() => {
    const stop = new AbortController();
    if (mayRead) void followEvents(client, cache, stop.signal);
    return () => stop.abort();
  }, [client, cache, mayRead]);
  useEffect(() => returns.subscribe(() => void cache.invalidateQueries()), [cache]);
  useEffect(
    () => () => {
      client.close();
      clearToasts();
    },
    [client],
  );
  return (
    <Context value={{ client, account }}>
      <QueryClientProvider client={cache}>{children}</QueryClientProvider>
    </Context>
  );
}

export function useServer(): Server {
  const server = use(Context);
  if (!server) throw new Error("nobody is logged in");
  return server;
}

interface ReadOptions<T> {
  /** Reads it again this often, while the tab is shown and someone is at it. */
  pollMs?: number | false | ((data: T | undefined) => number | false);
  /** Reads it only when it is first shown and on `refetch`, since reading has a cost or an effect. */
  once?: boolean;
  enabled?: boolean;
}

/** Reads from the server, through the cache. Keys that begin `"sandbox", id` follow its events. */
export function useRead<T>(
  queryKey: readonly unknown[],
  read: (client: Client, signal: AbortSignal) => Promise<T>,
  { pollMs = false, once = false, enabled = true }: ReadOptions<NoInfer<T>> = {},
) {
  const { client } = useServer();
  return useQuery<T>({
    queryKey,
    queryFn: ({ signal }) => read(client, signal),
    refetchInterval: ({ state }) => {
      const ms = typeof pollMs === "function" ? pollMs(state.data) : pollMs;
      return ms && pace(ms);
    },
    enabled,
    ...(once && { staleTime: "static", gcTime: 0 }),
  });
}

/** Returns a function that waits for a change, and then reads again all under a key. */
export function useChange(...queryKey: unknown[]) {
  const cache = useQueryClient();
  return async <T,>(change: Promise<T>): Promise<T> => {
    try {
      return await change;
    } finally {
      // Also after a failure, which may mean that someone else changed it first.
      void cache.invalidateQueries({ queryKey });
    }
  };
}
