/** Reads what was typed in a form. */
export class FormValues {
  readonly #data: FormData;

  constructor(form: HTMLFormElement) {
    this.#data = new FormData(form);
  }

  /** Exactly as typed, as a password must be. */
  exact(name: string): string {
    return this.all(name)[0] ?? "";
  }

  text(name: string): string {
    return this.exact(name).trim();
  }

  optional(name: string): string | undefined {
    return this.text(name) || undefined;
  }

  number(name: string): number | undefined {
    return this.text(name) ? Number(this.text(name)) : undefined;
  }

  checked(name: string): boolean {
    return this.#data.has(name);
  }

  all(name: string): string[] {
    return this.#data.getAll(name).filter((value) => typeof value === "string");
  }

  /** The lines that are not blank. */
  lines(name: string): string[] {
    const lines = this.exact(name).split(/\r\n?|\n/);
    return lines.map((line) => line.trim()).filter(Boolean);
  }

  /** A `key=value` on each line. */
  pairs(name: string): Record<string, string> {
    const pairs = this.lines(name).map((line): [string, string] => {
      const at = line.indexOf("=");
      if (at < 1) throw new Error(`Write “${line}” as key=value.`);
      return [line.slice(0, at).trim(), line.slice(at + 1).trim()];
    });
    return Object.fromEntries(pairs);
  }
}
