import type { ReactNode } from "react";
import { Link } from "wouter";

import { relative } from "../text/format";
import { visible } from "../text/visible";
import type { Tone } from "./Notice";
import { Store, useStore } from "./store";

export function Badge({
  tone,
  busy,
  children,
}: {
  tone: Tone;
  busy?: boolean;
  children: ReactNode;
}) {
  return <span className={`badge tone-${tone}${busy ? " busy" : ""}`}>{children}</span>;
}

/** Untrusted text in a fixed width, isolated so that its direction cannot reorder its neighbours. */
export function Code({ children }: { children: string }) {
  return (
    <code>
      <bdi dir="ltr">{visible(children)}</bdi>
    </code>
  );
}

const TICK_MS = 15_000;
const clock = new Store(Date.now());
setInterval(() => {
  clock.set(Date.now());
}, TICK_MS);

/** How long ago, with the exact time as a tooltip. */
export function Ago({ time }: { time: Date | undefined }) {
  const now = useStore(clock);
  // A guest can give a file a time that no date can hold.
  if (!time || Number.isNaN(time.getTime())) return null;
  return (
    <time className="nowrap" dateTime={time.toISOString()} title={time.toLocaleString()}>
      {relative(time, now)}
    </time>
  );
}

const TIME_OF_DAY = new Intl.DateTimeFormat(undefined, { timeStyle: "medium", hourCycle: "h23" });
const DAY = new Intl.DateTimeFormat(undefined, { month: "short", day: "numeric" });

/** The time to the second, with the day unless that is today. */
export function Moment({ time }: { time: Date | undefined }) {
  const now = useStore(clock);
  if (!time) return null;
  const isToday = time.toDateString() === new Date(now).toDateString();
  return (
    <time className="mono muted nowrap" dateTime={time.toISOString()} title={time.toLocaleString()}>
      {isToday ? "" : `${DAY.format(time)} `}
      {TIME_OF_DAY.format(time)}
    </time>
  );
}

interface ChipsProps {
  texts: readonly string[];
  /** The rest are only counted. */
  most?: number;
  linkTo?: (text: string) => string;
}

export function Chips({ texts, most = Infinity, linkTo }: ChipsProps) {
  if (!texts.length) return null;
  return (
    <div className="chips">
      {texts.slice(0, most).map((text) => {
        const shown = visible(text);
        const content = (
          <span dir="ltr" title={shown}>
            {shown}
          </span>
        );
        return linkTo ? (
          <Link key={text} className="chip" href={linkTo(text)}>
            {content}
          </Link>
        ) : (
          <span key={text} className="chip">
            {content}
          </span>
        );
      })}
      {texts.length > most && <span className="chip">+{texts.length - most}</span>}
    </div>
  );
}

/** Labels as `key=value`, in order. */
export function labelTexts(labels: Readonly<Record<string, string>>): string[] {
  return Object.entries(labels)
    .map(([key, value]) => `${key}=${value}`)
    .sort();
}

interface MeterProps {
  name: string;
  used: number;
  limit: number;
  format?: (amount: number) => string;
}

export function Meter({ name, used, limit, format = String }: MeterProps) {
  const share = limit ? Math.min(used / limit, 1) : 1;
  const text = `${format(used)} of ${format(limit)}`;
  return (
    <div className={`meter tone-${share > 0.9 ? "bad" : share > 0.75 ? "warn" : "info"}`}>
      <div className="row spread">
        <span>{name}</span>
        <span className="muted">{text}</span>
      </div>
      <div
        className="meter-track"
        role="meter"
        aria-label={name}
        aria-valuenow={Math.round(share * 100)}
        aria-valuetext={text}
      >
        <div style={{ width: `${String(share * 100)}%` }} />
      </div>
    </div>
  );
}
