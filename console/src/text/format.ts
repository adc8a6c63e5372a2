/** Writes amounts, times and commands for people. */

const UNITS = ["B", "KiB", "MiB", "GiB", "TiB", "PiB"];
const MIB = 1 << 20;

export function bytes(amount: number): string {
  const power = Math.min(Math.floor(Math.log2(Math.max(amount, 1)) / 10), UNITS.length - 1);
  const value = amount / 1024 ** power;
  return `${String(Number(value.toFixed(value < 100 ? 1 : 0)))} ${UNITS[power] ?? ""}`;
}

export function mebibytes(amount: number): string {
  return bytes(amount * MIB);
}

/** Such as `3 files`. */
export function count(amount: number, noun: string, plural = `${noun}s`): string {
  return `${amount.toLocaleString("en")} ${amount === 1 ? noun : plural}`;
}

/** Such as `850 ms`, `4.2 s` or `3 h 20 min`. */
export function duration(seconds: number): string {
  if (seconds > 0 && seconds < 1) return `${String(Math.round(seconds * 1000))} ms`;
  if (seconds < 60) return `${String(Number(seconds.toFixed(seconds < 10 ? 1 : 0)))} s`;
  const [large, small, size, step] =
    seconds < 3600
      ? (["min", "s", 60, 1] as const)
      : seconds < 86400
        ? (["h", "min", 3600, 60] as const)
        : (["d", "h", 86400, 3600] as const);
  const rest = Math.floor((seconds % size) / step);
  const whole = `${String(Math.floor(seconds / size))} ${large}`;
  return rest ? `${whole} ${String(rest)} ${small}` : whole;
}

/** Such as `5 min ago` or `in 2 d`. */
export function relative(time: Date, now: number): string {
  const seconds = Math.abs(now - time.getTime()) / 1000;
  if (seconds < 60) return time.getTime() - now > 30_000 ? "in under a minute" : "just now";
  const unit = seconds < 3600 ? 60 : seconds < 2 * 86400 ? 3600 : 86400;
  const span = duration(Math.round(seconds / unit) * unit);
  return time.getTime() < now ? `${span} ago` : `in ${span}`;
}

/** Turns a word of the API, such as `timed_out`, into `Timed out`. */
export function sentence(word: string): string {
  return word.charAt(0).toUpperCase() + word.slice(1).replaceAll("_", " ");
}

/** Writes an argv as a shell would take it. One that only hands a line to a shell is that line. */
export function commandLine(argv: readonly string[]): string {
  const [program = "", flag, line] = argv;
  if (argv.length === 3 && /^(\/bin\/)?(ba)?sh$/.test(program) && flag === "-c") return line ?? "";
  const quote = (word: string) =>
    /^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", `'\\''`)}'`;
  return argv.map(quote).join(" ");
}
