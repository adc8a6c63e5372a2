import { useState } from "react";

import { Card } from "../components/layout";
import type { Tone } from "../components/Notice";

export interface Point {
  /** The interval that the value stands for, in milliseconds. */
  start: number;
  end: number;
  value: number;
}

interface Props {
  title: string;
  tone: Tone;
  points: readonly Point[];
  /** The value at the top of the chart. */
  top: number;
  format: (value: number) => string;
  /** Whether the latest value is the present one. Otherwise its time is shown. */
  isCurrent: boolean;
}

// The drawing's own units. It is stretched to its box.
const SIZE = 1000;
const CLOCK = new Intl.DateTimeFormat(undefined, { timeStyle: "medium", hourCycle: "h23" });

/** Splits the points where a sample is missing, as while the sandbox was parked. */
function runsOf(points: readonly Point[]): Point[][] {
  const runs: Point[][] = [];
  let previous: Point | undefined;
  for (const point of points) {
    if (!previous || point.start - previous.end > (point.end - point.start) / 2) runs.push([]);
    runs.at(-1)?.push(point);
    previous = point;
  }
  return runs;
}

/** An area chart over time. Its heading has the latest value, or the one under the pointer. */
export function Chart({ title, tone, points, top, format, isCurrent }: Props) {
  const [pointed, setPointed] = useState<Point>();
  const [first, last] = [points[0], points.at(-1)];
  if (!first || !last) return null;
  const span = last.end - first.start;
  const x = (time: number) => (((time - first.start) / span) * SIZE).toFixed(1);
  const y = (value: number) => ((1 - value / top) * SIZE).toFixed(1);
  const middle = (point: Point) => (point.start + point.end) / 2;
  const peak = format(Math.max(...points.map((point) => point.value)));

  const paths = runsOf(points).map((run) => {
    const corners = run.flatMap((point, index) =>
      [
        ...(index === 0 ? [point.start] : []),
        middle(point),
        ...(index === run.length - 1 ? [point.end] : []),
      ].map((time) => `${x(time)},${y(point.value)}`),
    );
    const line = `M${corners.join("L")}`;
    return { line, area: `${line}V${y(0)}H${x(run[0]?.start ?? 0)}Z` };
  });

  return (
    <Card
      title={title}
      actions={
        <span>
          <strong>{format((pointed ?? last).value)}</strong>{" "}
          <span className="muted">
            {pointed
              ? `at ${CLOCK.format(pointed.start)}`
              : `${isCurrent ? "" : `at ${CLOCK.format(last.start)} `}· peak ${peak}`}
          </span>
        </span>
      }
    >
      <div className={`chart tone-${tone}`}>
        <div className="chart-values" aria-hidden>
          {[top, top / 2, 0].map((value) => (
            <span key={value}>{format(value)}</span>
          ))}
        </div>
        <svg
          viewBox={[0, 0, SIZE, SIZE].join(" ")}
          preserveAspectRatio="none"
          role="img"
          aria-label={`${title} over time: latest ${format(last.value)}, peak ${peak}`}
          onPointerLeave={() => {
            setPointed(undefined);
          }}
          onPointerMove={(event) => {
            const box = event.currentTarget.getBoundingClientRect();
            const time = first.start + ((event.clientX - box.left) / box.width) * span;
            setPointed(points.find((point) => time < point.end));
          }}
        >
          {[0, SIZE / 2, SIZE].map((at) => (
            <line key={at} className="chart-grid" x2={SIZE} y1={at} y2={at} />
          ))}
          <path className="chart-area" d={paths.map((path) => path.area).join("")} />
          <path className="chart-line" d={paths.map((path) => path.line).join("")} />
          {pointed && (
            <line
              className="chart-cursor"
              x1={x(middle(pointed))}
              x2={x(middle(pointed))}
              y2={SIZE}
            />
          )}
        </svg>
        <div className="chart-times" aria-hidden>
          {[0, 0.5, 1].map((share) => (
            <span key={share}>{CLOCK.format(first.start + share * span)}</span>
          ))}
        </div>
      </div>
    </Card>
  );
}
