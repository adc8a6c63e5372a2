/** Listens on a local port, and relays each connection to a sandbox's. */

import { once } from "node:events";
import { createServer, type AddressInfo, type Socket } from "node:net";
import { onAbort, Scope, until } from "../../calls/aborting.js";
import type { Session } from "../../calls/session.js";
import { ConfigurationError, SandmeshError } from "../../errors.js";
import { MAX_FORWARDED_CONNECTIONS } from "../../limits.js";
import { checkPort, invalid } from "../../messages/checks.js";
import type { Forward, ForwardOptions } from "../../sandbox/ports.js";
import { connect, type OpenPort } from "./connection.js";

export async function forward(session: Session, options: ForwardOptions): Promise<Forward> {
  const { localPort = 0, address = "127.0.0.1", onError, signal } = options;
  checkPort("localPort", localPort, 0);
  // Node would take it for every address.
  if (!address) throw invalid("address", "it is empty");
  const { closed } = await session.open(signal);
  const server = createServer({ allowHalfOpen: true, pauseOnConnect: true, noDelay: true });
  try {
    await once(server.listen(localPort, address), "listening");
  } catch (error) {
    const cause = (error as NodeJS.ErrnoException).code;
    const message = `cannot listen on port ${localPort} of ${address} (${cause}); choose another`;
    throw new ConfigurationError(message, { reason: "CANNOT_LISTEN" });
  }
  const port = (server.address() as AddressInfo).port;
  const stopped = new Promise<void>((resolve) => server.once("close", resolve));
  const open = new Scope(signal, closed);
  const waiting: (() => Promise<void>)[] = [];
  let active = 0;

  async function serveWaiting() {
    active++;
    for (let serve; (serve = waiting.shift());) await serve();
    active--;
  }
  // A failed accept, as for lack of file descriptors, costs only that connection.
  server.on("error", () => undefined);
  server.on("connection", (peer) => {
    const scope = new Scope(open.signal);
    peer.on("error", (error) => scope.close(error));
    const keep = onAbort(scope.signal, () => reset(peer));
    waiting.push(async () => {
      try {
        await relay(await connect(session, scope.signal), peer, scope);
        keep();
        peer.destroySoon();
      } catch (error) {
        if (error instanceof SandmeshError && !scope.signal.aborted) onError?.(error);
      } finally {
        scope.close();
      }
    });
    if (active < MAX_FORWARDED_CONNECTIONS) void serveWaiting();
  });
  onAbort(open.signal, () => server.close());

  const close = () => {
    open.close();
    return stopped;
  };
  return { localPort: port, close, [Symbol.asyncDispose]: close };
}

/** Ends a connection so that its other end does not take the cut for a clean end. */
function reset(peer: Socket): void {
  if (peer.writableEnded || peer.destroyed) peer.destroy();
  else peer.resetAndDestroy();
}

/** Copies bytes both ways, until both directions have ended. */
async function relay(connection: OpenPort, peer: Socket, scope: Scope): Promise<void> {
  async function toSandbox() {
    for await (const data of peer.iterator({ destroyOnReturn: false })) {
      await connection.write(data as Buffer);
    }
    await connection.writeEof();
  }
  toSandbox().catch((error: unknown) => {
    // If the server has only stopped reading, what it sent is still to be relayed.
    if (!(error instanceof SandmeshError)) scope.close(error);
  });
  for await (const data of connection) {
    await until(scope.signal, new Promise((resolve) => peer.write(data, resolve)));
  }
  peer.end();
  await connection.waitForEnd();
}
