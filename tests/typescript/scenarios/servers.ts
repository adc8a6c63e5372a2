/** A server in the sandbox, for scenarios on ports. */

import type { TestContext } from "node:test";
import { box, readUntil } from "./stack.js";

/** It echoes, and says `bye` once the client has half-closed. */
const ECHO = `
import socketserver
class Echo(socketserver.BaseRequestHandler):
    def handle(self):
        while data := self.request.recv(65536):
            self.request.sendall(data)
        self.request.sendall(b"bye")
socketserver.ThreadingTCPServer.allow_reuse_address = True
server = socketserver.ThreadingTCPServer(("127.0.0.1", 7007), Echo)
print("listening", flush=True)
server.serve_forever()
`;

/** Starts the server, and returns its port. */
export async function echoServer(t: TestContext): Promise<number> {
  const server = await box.start(["python3", "-c", ECHO]);
  t.after(() => server.kill().then(() => server.wait()));
  await readUntil(server.output(), "listening");
  return 7007;
}
