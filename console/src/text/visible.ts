// Controls, format characters (bidi overrides, zero widths), separators, lone surrogates, and the
// letters and marks that draw nothing. The emoji variation selector is harmless, and stays.
const HIDDEN = /(?!\ufe0f)[\p{Cc}\p{Cf}\p{Zl}\p{Zp}\p{Cs}\p{Default_Ignorable_Code_Point}]/gu;

function spell(character: string): string {
  const code = (character.codePointAt(0) ?? 0).toString(16).toUpperCase().padStart(4, "0");
  return `⟨U+${code}⟩`;
}

/** Spells out the characters that would hide or reorder a name, such as `⟨U+202E⟩`. */
export function visible(text: string): string {
  return text.replace(HIDDEN, spell);
}

/** Like `visible`, for text of many lines. It keeps newlines and tabs. */
export function visibleLines(text: string): string {
  return text.replace(HIDDEN, (found) => (found === "\n" || found === "\t" ? found : spell(found)));
}

/** Cuts text to a length, and marks the cut. */
export function shorten(text: string, most: number): string {
  return text.length > most ? `${text.slice(0, most).toWellFormed()}…` : text;
}

/** Whether decoded bytes are mostly not text. */
export function isBinary(text: string): boolean {
  // eslint-disable-next-line no-control-regex -- These are what it counts.
  const odd = text.length - text.replace(/[\0-\x06\x0e-\x1a\ufffd]+/g, "").length;
  return odd > 16 && odd > text.length / 10;
}
