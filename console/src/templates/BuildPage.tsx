import { useQueryClient } from "@tanstack/react-query";
import { Plus, CircleStop } from "lucide-react";
import type { Build, Client } from "sandmesh";

import { Button } from "../components/Button";
import { DialogButton, FormDialog, useOpenDialog } from "../components/Dialog";
import { Card, Page } from "../components/layout";
import { Loaded } from "../components/Loaded";
import { Notice, messageOf } from "../components/Notice";
import { Ago, Badge, Code } from "../components/values";
import type { Log } from "../output/follow";
import { DownloadLog, LiveOutput } from "../output/LiveOutput";
import { CreateSandbox } from "../sandboxes/CreateSandbox";
import { pace } from "../server/attention";
import { useChange, useRead, useServer } from "../server/context";
import { Needs, useRefusal } from "../server/permissions";
import { duration } from "../text/format";
import { visible } from "../text/visible";

// For a tab that does not hold the stream, whose end brings the result.
const POLL_MS = 10_000;
const STATES = {
  reserved: ["plain", "Reserved"],
  running: ["info", "Building"],
  succeeded: ["good", "Succeeded"],
  failed: ["bad", "Failed"],
} as const;

export function BuildBadge({ build: { state } }: { build: Build }) {
  const [tone, name] = STATES[state];
  return (
    <Badge tone={tone} busy={state === "running"}>
      {name}
    </Badge>
  );
}

export function buildTime({ createTime, endTime }: Build): string {
  return createTime && endTime ? duration((endTime.getTime() - createTime.getTime()) / 1000) : "";
}

function logOf(client: Client, buildId: string, isComplete: () => boolean): Log {
  return {
    async *read(offset, follow, signal) {
      for await (const data of client.templates.logs(buildId, { offset, follow, signal })) {
        yield { data, offset, stream: "stdout" };
        offset += data.length;
      }
    },
    isComplete,
    pollMs: () => pace(POLL_MS),
  };
}

export function BuildPage({ id }: { id: string }) {
  const { client } = useServer();
  const change = useChange("builds");
  const cache = useQueryClient();
  const key = ["builds", id];
  const query = useRead(key, (_, signal) => client.templates.getBuild(id, { signal }), {
    enabled: !useRefusal("templates"),
    pollMs: (build) => !build?.endTime && POLL_MS,
  });
  const build = query.data;
  const log = logOf(client, id, () => !!cache.getQueryData<Build>(key)?.endTime);

  const cancellation = (
    <FormDialog
      title="Cancel this build?"
      action="Cancel build"
      destroys
      onSubmit={() => change(client.templates.cancel(id))}
    >
      <p>Its name stays on the template that has it now.</p>
    </FormDialog>
  );
  const refusal = useRefusal("write");
  const openDialog = useOpenDialog();
  async function create({ names, digest }: Build) {
    // A later build may have taken the name.
    const templates = await client.templates.list();
    const named = templates.find((each) => each.digest === digest && names.includes(each.name));
    openDialog(<CreateSandbox template={named?.name ?? digest} />);
  }
  const actions =
    build?.state === "running" ? (
      <DialogButton look="danger" icon={CircleStop} dialog={cancellation}>
        Cancel build
      </DialogButton>
    ) : (
      build?.state === "succeeded" && (
        <Button look="primary" icon={Plus} refusal={refusal} onClick={() => create(build)}>
          New sandbox
        </Button>
      )
    );
  return (
    <Page
      title={`Build of ${visible(build?.names.join(", ") ?? "a template")}`}
      back={{ href: "/templates", name: "Templates" }}
      badge={build && <BuildBadge build={build} />}
      about={
        build && (
          <>
            <Code>{id}</Code> · began <Ago time={build.createTime} />
            {build.endTime && ` · took ${buildTime(build)}`}
          </>
        )
      }
      actions={actions}
    >
      <Needs need="templates">
        <Loaded query={query}>
          {({ failure }) => (
            <>
              {failure && (
                <Notice tone="bad" title="The build failed">
                  {messageOf(failure)}
                </Notice>
              )}
              <Card title="Log" actions={<DownloadLog name={`${id}.log`} log={log} />}>
                <LiveOutput
                  label="Build log"
                  log={log}
                  lease="build-log"
                  onEnd={() => void query.refetch()}
                />
              </Card>
            </>
          )}
        </Loaded>
      </Needs>
    </Page>
  );
}
