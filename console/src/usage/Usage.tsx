import { useQueryClient } from "@tanstack/react-query";
import { ChartLine } from "lucide-react";
import type { UsageSample } from "sandmesh";

import { useAddress } from "../components/address";
import { Segments } from "../components/fields";
import { Card, Empty } from "../components/layout";
import { Loaded } from "../components/Loaded";
import type { SandboxProps } from "../sandboxes/parts";
import { useRead } from "../server/context";
import { bytes } from "../text/format";
import { Chart } from "./Chart";

const RANGES = [
  { value: "", name: "15 min", minutes: 15 },
  { value: "hour", name: "Hour", minutes: 60 },
  { value: "day", name: "Day", minutes: 24 * 60 },
];
// A worker takes a sample this often, and gives at most this many.
const POLL_MS = 5000;
const MAX_SAMPLES = 2160;
const LEAST_MEMORY_SCALE = 16 << 20;

interface ChartsProps {
  samples: UsageSample[];
  minutes: number;
  isCurrent: boolean;
}

function Charts({ samples, minutes, isCurrent }: ChartsProps) {
  // Up to its last sample, so that a parked sandbox still shows what it last did.
  const from = (samples.at(-1)?.startTime.getTime() ?? 0) - minutes * 60_000;
  const shown = samples.filter(({ startTime }) => startTime.getTime() > from);
  const points = (field: "cpuPercent" | "memoryBytes") =>
    shown.map((sample) => {
      const start = sample.startTime.getTime();
      return { start, end: start + sample.intervalMs, value: sample[field] };
    });
  const peak = Math.max(LEAST_MEMORY_SCALE, ...shown.map((sample) => sample.memoryBytes));
  return (
    <div className="columns">
      <Chart
        title="CPU"
        tone="info"
        points={points("cpuPercent")}
        isCurrent={isCurrent}
        top={100}
        format={(value) => `${Math.round(value)}%`}
      />
      <Chart
        title="Memory"
        tone="good"
        points={points("memoryBytes")}
        isCurrent={isCurrent}
        top={2 ** Math.ceil(Math.log2(peak))}
        format={bytes}
      />
    </div>
  );
}

/** A sandbox's CPU and memory over time, measured from outside it. */
export function Usage({ box, info }: SandboxProps) {
  const address = useAddress();
  const cache = useQueryClient();
  const range = RANGES.find(({ value }) => value === address.get("range"));
  const key = ["sandbox", box.id, "usage"];
  const query = useRead(
    key,
    async (_, signal) => {
      const known = cache.getQueryData<UsageSample[]>(key) ?? [];
      const startTime = known.length < MAX_SAMPLES ? known.at(-1)?.startTime : undefined;
      const added = await box.usageSamples({ startTime, signal });
      const first = added[0]?.startTime.getTime() ?? Infinity;
      return [
        ...(startTime ? known : []).filter((sample) => sample.startTime.getTime() < first),
        ...added,
      ];
    },
    { pollMs: info.state === "running" && POLL_MS },
  );
  return (
    <Loaded query={query}>
      {(samples) =>
        samples.length ? (
          <>
            <div className="row spread">
              <p className="muted small">
                Measured from outside the guest. Memory is what it shares with no other sandbox.
              </p>
              <Segments
                label="Time shown"
                value={range?.value ?? ""}
                options={RANGES}
                onChange={(value) => address.set({ range: value }, { replace: true })}
              />
            </div>
            <Charts
              samples={samples}
              minutes={range?.minutes ?? 15}
              isCurrent={info.state === "running"}
            />
          </>
        ) : (
          <Card>
            <Empty icon={ChartLine} title="No measurements yet">
              CPU and memory appear here once it has run for about ten seconds.
            </Empty>
          </Card>
        )
      }
    </Loaded>
  );
}
