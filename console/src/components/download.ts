import { visible } from "../text/visible";

// Long enough for the browser to begin saving it.
const URL_LIFE_MS = 30_000;

/** Saves a guest's bytes as a file. Their type keeps a browser from ever rendering them. */
export async function download(
  name: string,
  chunks: AsyncIterable<Uint8Array | string> | Iterable<Uint8Array | string>,
): Promise<void> {
  // Blobs leave the page's heap, and a browser moves large ones to disk.
  const parts: Blob[] = [];
  for await (const chunk of chunks) parts.push(new Blob([chunk as BlobPart]));
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob(parts, { type: "application/octet-stream" }));
  link.download = visible(name);
  link.click();
  setTimeout(() => {
    URL.revokeObjectURL(link.href);
  }, URL_LIFE_MS);
}
