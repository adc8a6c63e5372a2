/** Says what the server would refuse, so that the page need not offer it. The server still decides. */

import { Lock } from "lucide-react";
import type { ReactNode } from "react";
import type { Scope } from "sandmesh";

import { Card, Empty } from "../components/layout";
import { useServer } from "./context";

export type Need = Scope | "admin" | "operator";

/** Why this login may not do what has this need. Nothing if it may. */
export function useRefusal(need: Need): string | undefined {
  const { scopes, role, operator } = useServer().account;
  if (need === "operator") return operator ? undefined : "This needs an operator’s login.";
  if (need === "admin") {
    if (role === "admin") return undefined;
    return role
      ? `This needs an admin’s login, and you are a ${role}.`
      : "This needs an admin’s login, and you came by an API key’s link. Log in with a password, or run “sudo sandmesh console --admin”.";
  }
  if (scopes.includes(need)) return undefined;
  return `This needs the ${need} scope, which ${role ? `a ${role}` : "this API key"} does not have.`;
}

/** Shows its children only to those who may see them, and tells the others why not. */
export function Needs({ need, children }: { need: Need; children: ReactNode }) {
  const refusal = useRefusal(need);
  if (!refusal) return children;
  return (
    <Card>
      <Empty icon={Lock} title="You do not have access to this">
        {refusal}
      </Empty>
    </Card>
  );
}
