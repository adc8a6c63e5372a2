/** What several screens show of network rules. */

import type { Policy } from "sandmesh";

import { Chips } from "../components/values";

export const RULE_HINT =
  "Such as example.com, *.example.com, db.example.com:5432 or GET api.example.com/v1.";

export function PolicyRules({
  policy: { networkPolicy },
  most,
}: {
  policy: Policy;
  most?: number;
}) {
  const texts = networkPolicy.effectiveRules.map(({ action, text = "" }) =>
    action === "deny" ? `deny ${text}` : text,
  );
  if (networkPolicy.allowPublic) texts.unshift("any public destination");
  return texts.length ? (
    <Chips texts={texts} most={most} />
  ) : (
    <span className="muted">Denies everything</span>
  );
}
