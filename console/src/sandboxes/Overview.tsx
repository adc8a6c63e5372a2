import type { Lifecycle } from "sandmesh";
import { Link } from "wouter";

import { RecentCommands } from "../commands/Commands";
import { withQuery } from "../components/address";
import { DialogButton } from "../components/Dialog";
import { Card, Facts } from "../components/layout";
import { Ago, Chips, Code, labelTexts } from "../components/values";
import { useRefusal } from "../server/permissions";
import { count, duration, mebibytes, sentence } from "../text/format";
import { visible } from "../text/visible";
import { Usage } from "../usage/Usage";
import { Rename } from "./Lifecycle";
import { type SandboxProps, sizeOf } from "./parts";

const ISOLATION = { kvm: "KVM", emulated: "Emulated, which is not a security boundary" };

function whenIdle({ idleAction, idleTimeoutMs = 0 }: Lifecycle): string {
  return idleAction === "none"
    ? "Keeps running"
    : `${sentence(idleAction)}s after ${duration(idleTimeoutMs / 1000)}`;
}

export function Overview({ box, info }: SandboxProps) {
  const { lifecycle, networkPolicy: policy } = info;
  const labels = labelTexts(info.labels);
  const annotations = labelTexts(info.annotations);
  const network = info.offline
    ? "Offline"
    : policy.name
      ? `The policy “${visible(policy.name)}”`
      : policy.allowPublic
        ? "Any public destination"
        : policy.effectiveRules.length
          ? count(policy.effectiveRules.length, "rule")
          : "Denies everything";
  const edit = (
    <>
      <Link className="button quiet" href={`/reports/${info.id}`}>
        Report
      </Link>
      <DialogButton refusal={useRefusal("write")} dialog={<Rename box={box} info={info} />}>
        Edit
      </DialogButton>
    </>
  );
  return (
    <>
      <Usage box={box} info={info} />
      <div className="columns">
        <RecentCommands box={box} info={info} />
        <Card title="Details" actions={edit}>
          <Facts
            of={{
              Id: <Code>{info.id}</Code>,
              Labels: labels.length > 0 && (
                <Chips texts={labels} linkTo={(label) => withQuery("/sandboxes", { label })} />
              ),
              Annotations: annotations.length > 0 && <Chips texts={annotations} />,
              Size: `${sizeOf(info.resources)} · ${mebibytes(info.resources.diskMib)} of disk`,
              Network: <Link href={`/sandboxes/${info.id}/network`}>{network}</Link>,
              Secrets: info.secrets.length > 0 && (
                <Chips texts={info.secrets.map(({ secret }) => secret)} />
              ),
              "Forked from": info.parentId && (
                <Link href={`/sandboxes/${info.parentId}`}>
                  <Code>{info.parentId}</Code>
                </Link>
              ),
              "From snapshot": info.snapshot && <Code>{info.snapshot}</Code>,
              Created: <Ago time={info.createTime} />,
              "When idle": whenIdle(lifecycle),
              "Run ends": lifecycle.runEndTime && <Ago time={lifecycle.runEndTime} />,
              Expires: lifecycle.expireTime && <Ago time={lifecycle.expireTime} />,
              Isolation: info.isolation && ISOLATION[info.isolation],
              Worker: info.workerId && <Code>{info.workerId}</Code>,
            }}
          />
        </Card>
      </div>
    </>
  );
}
