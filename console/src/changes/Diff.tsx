import { useState } from "react";

import { Button } from "../components/Button";
import { count } from "../text/format";
import { shorten, visibleLines } from "../text/visible";

export interface DiffLine {
  kind: "added" | "deleted" | "hunk" | "same";
  text: string;
  before?: number;
  after?: number;
}

// A diff may be 2 MiB of short lines, or one line. These bound what is drawn; the patch has it all.
const LINES_AT_ONCE = 200;
const MAX_LINES = 5000;
const MAX_LINE_CHARACTERS = 1000;

/** Numbers the lines of one file's unified diff, and leaves out its headers. */
export function parseDiff(diff: string): DiffLine[] {
  const lines: DiffLine[] = [];
  let [before, after, inHunk] = [0, 0, false];
  for (const text of diff.split("\n")) {
    const hunk = /^@@ -(\d+)\S* \+(\d+)/.exec(text);
    if (hunk) {
      [before, after, inHunk] = [Number(hunk[1]), Number(hunk[2]), true];
      lines.push({ kind: "hunk", text });
    } else if (text.startsWith("diff ")) inHunk = false;
    else if (!inHunk || !text) continue;
    else if (text.startsWith("+")) lines.push({ kind: "added", text, after: after++ });
    else if (text.startsWith("-")) lines.push({ kind: "deleted", text, before: before++ });
    else if (text.startsWith(" "))
      lines.push({ kind: "same", text, before: before++, after: after++ });
    else lines.push({ kind: "hunk", text });
  }
  return lines;
}

export function Diff({ lines }: { lines: readonly DiffLine[] }) {
  const [shown, setShown] = useState(LINES_AT_ONCE);
  return (
    <>
      <div className="diff">
        {lines.slice(0, shown).map((line, index) => (
          <div key={index} className={`diff-line ${line.kind}`}>
            <span>{line.before}</span>
            <span>{line.after}</span>
            <code>{visibleLines(shorten(line.text, MAX_LINE_CHARACTERS))}</code>
          </div>
        ))}
      </div>
      {lines.length > shown && (
        <div className="card-foot row spread">
          <span className="muted">
            {count(lines.length - shown, "more line")}. The patch has them all.
          </span>
          {shown < MAX_LINES && (
            <Button
              onClick={() => {
                setShown(shown + 4 * LINES_AT_ONCE);
              }}
            >
              Show more
            </Button>
          )}
        </div>
      )}
    </>
  );
}
