import { FileQuestion } from "lucide-react";
import type { FileInfo } from "sandmesh";

import { Empty } from "../components/layout";
import { bytes } from "../text/format";
import { isBinary, visibleLines } from "../text/visible";

/** How much of a file is shown. More would be slow to lay out. */
export const PREVIEW_BYTES = 64 << 10;

function decode(content: Uint8Array): string {
  const mark = content.subarray(0, 2).join();
  const encoding = mark === "255,254" ? "utf-16le" : mark === "254,255" ? "utf-16be" : "utf-8";
  return new TextDecoder(encoding).decode(content, { stream: true }).replaceAll("\r\n", "\n");
}

/** The start of a file, always as plain text. */
export function FileContent({
  file,
  content,
}: {
  file: FileInfo;
  content: Uint8Array | undefined;
}) {
  if (!content)
    return (
      <Empty icon={FileQuestion} title={`This is a ${file.type}`}>
        It has no content to show.
      </Empty>
    );
  if (!content.length) return <Empty icon={FileQuestion} title="This file is empty" />;
  const text = decode(content);
  if (isBinary(text)) {
    return (
      <Empty icon={FileQuestion} title="This file is not text">
        It has {bytes(file.size)}. Download it to look at it.
      </Empty>
    );
  }
  return (
    <>
      <pre className="file-text">{visibleLines(text)}</pre>
      {file.size > content.length && (
        <p className="card-foot muted">
          This is the first {bytes(content.length)} of {bytes(file.size)}. The download has it all.
        </p>
      )}
    </>
  );
}
