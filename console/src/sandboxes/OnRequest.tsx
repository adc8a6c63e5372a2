/** Any site can open an address of the console, so an address alone must start nothing. */

import { MousePointerClick } from "lucide-react";
import type { ReactNode } from "react";

import { Button } from "../components/Button";
import { Card, Empty } from "../components/layout";
import { Store, useStore } from "../components/store";

const [navigation] = performance.getEntriesByType("navigation") as PerformanceNavigationTiming[];
// No other site can reload this page.
const isWanted = new Store(navigation?.type === "reload");

/** Notes that the user, and not a link from elsewhere, has chosen what this page shows. */
export function noteRequest(): void {
  isWanted.set(true);
}

interface Props {
  /** The words on the button. */
  action: string;
  /** What showing the children does to the sandbox. */
  effect: string;
  children: ReactNode;
}

/** Holds back a view that acts on its sandbox, if the page was opened at it. */
export function OnRequest({ action, effect, children }: Props) {
  if (useStore(isWanted)) return children;
  const button = (
    <Button look="primary" onClick={noteRequest}>
      {action}
    </Button>
  );
  return (
    <Card>
      <Empty icon={MousePointerClick} title="You came here by a link" action={button}>
        {effect} A link does not do that by itself.
      </Empty>
    </Card>
  );
}
