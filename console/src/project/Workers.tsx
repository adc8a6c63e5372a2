import { Server } from "lucide-react";
import type { Capacity, QuotaAmounts, Worker } from "sandmesh";

import { Button } from "../components/Button";
import { Card, Empty, Page } from "../components/layout";
import { Loaded } from "../components/Loaded";
import { Notice } from "../components/Notice";
import { Pager, usePage } from "../components/paging";
import { Ago, Badge, Code, Meter } from "../components/values";
import { useChange, useRead, useServer } from "../server/context";
import { useRefusal } from "../server/permissions";
import { mebibytes } from "../text/format";
import { visible } from "../text/visible";

const POLL_MS = 10_000;
const AMOUNTS: Record<keyof QuotaAmounts, string> = {
  sandboxes: "Sandboxes",
  activeSandboxes: "Active sandboxes",
  vcpus: "vCPUs",
  memoryMib: "Memory",
  diskMib: "Disk",
  snapshots: "Snapshots",
  templates: "Templates",
  templateNames: "Template names",
  builds: "Running builds",
  uploads: "Uploads",
};

/** A meter for each amount that has a limit. */
function Meters({ used, limits }: { used: QuotaAmounts | Capacity; limits: QuotaAmounts }) {
  return (
    <div className="meters">
      {(Object.keys(AMOUNTS) as (keyof QuotaAmounts)[]).map((amount) => {
        const limit = limits[amount];
        const format = amount.endsWith("Mib") ? mebibytes : (n: number) => n.toLocaleString("en");
        return (
          limit !== undefined && (
            <Meter
              key={amount}
              name={AMOUNTS[amount]}
              used={(used as QuotaAmounts)[amount] ?? 0}
              limit={limit}
              format={format}
            />
          )
        );
      })}
    </div>
  );
}

function WorkerCard({ worker }: { worker: Worker }) {
  const { workers } = useServer().client;
  const change = useChange("workers");
  const { id, healthy, cordoned, draining, problem } = worker;
  const actions = (
    <>
      {(cordoned || draining) && (
        <Badge tone="warn" busy={draining}>
          {draining ? "Draining" : "Cordoned"}
        </Badge>
      )}
      <Badge tone={healthy ? "good" : "bad"}>{healthy ? "Healthy" : "Unhealthy"}</Badge>
      <Button
        refusal={useRefusal("operator")}
        onClick={() => change(cordoned ? workers.uncordon(id) : workers.cordon(id))}
      >
        {cordoned ? "Uncordon" : "Cordon"}
      </Button>
    </>
  );
  return (
    <Card title={visible(worker.host || id)} actions={actions}>
      {problem && <Notice tone="bad">{visible(problem)}</Notice>}
      <Meters used={worker.allocated} limits={worker.capacity} />
      <p className="card-foot muted small">
        <Code>{id}</Code> · {visible(`${worker.driver} ${worker.driverVersion}`)} ·{" "}
        {worker.isolation === "kvm" ? "KVM" : "emulated, which is not a security boundary"} ·{" "}
        {worker.sharedStore ? "shared" : "local"} store · reported{" "}
        <Ago time={worker.heartbeatTime} />
      </p>
    </Card>
  );
}

export function Workers() {
  const page = usePage();
  const workers = useRead(
    ["workers", page],
    (client, signal) => client.workers.page({ ...page, signal }),
    { pollMs: POLL_MS },
  );
  const quota = useRead(["quota"], (client, signal) => client.quota.get({ signal }), {
    pollMs: POLL_MS,
  });
  return (
    <Page title="Workers" about="The machines that run sandboxes, and how much of each is taken.">
      <Loaded query={workers}>
        {({ items, nextPageToken }) => (
          <>
            {items.map((worker) => (
              <WorkerCard key={worker.id} worker={worker} />
            ))}
            {!items.length && (
              <Card>
                <Empty icon={Server} title="No workers">
                  A worker appears here with its first report.
                </Empty>
              </Card>
            )}
            <Pager next={nextPageToken} />
          </>
        )}
      </Loaded>
      <Card title="This project’s quota">
        <Loaded query={quota}>
          {({ used, limits }) => <Meters used={used} limits={limits} />}
        </Loaded>
      </Card>
    </Page>
  );
}
