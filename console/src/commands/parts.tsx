/** What lists and reports show of a command. */

import type { Outcome, ProcessInfo } from "sandmesh";

import { Badge } from "../components/values";
import { commandLine, duration, sentence } from "../text/format";
import { shorten, visible } from "../text/visible";

type Command = Pick<ProcessInfo, "argv" | "startTime" | "outcome"> & { tag?: string };

/** The tag of the terminals that the console starts. */
export const TERMINAL_TAG = "console-terminal";
// An argv may be 512 KiB.
const SUMMARY_CHARACTERS = 300;
const SIGKILL = 9;

export function OutcomeBadge({ outcome }: { outcome: Outcome | undefined }) {
  if (!outcome)
    return (
      <Badge tone="info" busy>
        Running
      </Badge>
    );
  const { kind, exitCode, signal } = outcome;
  if (kind === "exited") return <Badge tone={exitCode ? "bad" : "good"}>Exit {exitCode}</Badge>;
  if (kind === "signaled")
    return <Badge tone="warn">{signal === SIGKILL ? "Killed" : `Signal ${signal}`}</Badge>;
  return <Badge tone={kind === "lost" ? "plain" : "bad"}>{sentence(kind)}</Badge>;
}

export function CommandSummary({ command }: { command: Command }) {
  const line = shorten(commandLine(command.argv).trim(), SUMMARY_CHARACTERS).replace(
    /\n\s*/g,
    " ↵ ",
  );
  // Anyone can give a tag, so it only adds to what was really run.
  const isTerminal = command.tag === TERMINAL_TAG;
  return (
    <code className="clamp" dir="ltr">
      {isTerminal && <span className="muted">(terminal) </span>}
      {visible(line)}
    </code>
  );
}

/** How long a command ran. Empty while it runs. */
export function runTime({ startTime, outcome }: Command): string {
  if (!startTime || !outcome?.endTime) return "";
  return duration(Math.max(0, outcome.endTime.getTime() - startTime.getTime()) / 1000);
}
