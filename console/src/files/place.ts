import type { Sandbox } from "sandmesh";

import { withQuery } from "../components/address";

/** Where the file browser is: in which sandbox, and as whom. */
export interface Place {
  box: Sandbox;
  user: string | undefined;
  reload: () => Promise<unknown>;
}

export function linkTo({ box, user }: Place, path: string): string {
  return withQuery(`/sandboxes/${box.id}/files`, { path, ...(user && { user }) });
}
