/** The client's calls on sandboxes' reports, and on totals of their usage. */

import { signalOf, type Connection } from "../calls/connection.js";
import { Lister } from "../calls/paging.js";
import { SandmeshError } from "../errors.js";
import { SandboxReportService } from "../gen/sandmesh/v1/reports_pb.js";
import { checked } from "../messages/checks.js";
import { labelFilter } from "../messages/parts.js";
import type { CallOptions, LabelFilter, Page, PageOptions } from "../options.js";
import type { SandboxReport, UsageTotal } from "../records/index.js";
import { Collection } from "./collection.js";

const { method } = SandboxReportService;

export interface TotalFilter extends CallOptions {
  labels?: LabelFilter;
}

export interface ReportFilter extends TotalFilter {
  deletedOnly?: boolean;
  /** By default, the oldest is first. */
  newestFirst?: boolean;
}

/** Give `labels`, `olderThanMs` or both. */
export interface ReportPurgeOptions extends CallOptions {
  /** Each must have all of these. */
  labels?: Readonly<Record<string, string>>;
  /** The least time since its sandbox was deleted. */
  olderThanMs?: number;
}

/**
 * `client.reports`: what sandboxes ran, reached and used, also after they are deleted.
 *
 * A list leaves each report's `commands` and `network` empty; `get` has those.
 */
export class Reports extends Collection<SandboxReport, ReportFilter> {
  /** @internal */
  constructor(connection: Connection) {
    const lister = Lister.of(
      connection,
      method.listSandboxReports,
      { labels: "object", deletedOnly: "boolean", newestFirst: "boolean" },
      ({ labels, deletedOnly, newestFirst }: ReportFilter) => ({
        label: labelFilter(labels),
        deletedOnly,
        newestFirst,
      }),
    );
    super(connection, lister);
  }

  /** Returns the report of a sandbox in any state, by id or alias, without waking it. */
  async get(sandboxId: string, options?: CallOptions): Promise<SandboxReport> {
    return this.connection.fetch(method.getSandboxReport, { sandboxId }, signalOf(options));
  }

  /** Deletes the report of a deleted sandbox. Its usage leaves the totals. */
  async delete(sandboxId: string, options?: CallOptions): Promise<void> {
    await this.connection.call(method.deleteSandboxReport, { sandboxId }, signalOf(options));
  }

  /** Deletes the reports of deleted sandboxes, and returns how many. */
  async purge(options: ReportPurgeOptions): Promise<number> {
    const { signal, ...values } = checked(options, { labels: "object", olderThanMs: "amount" });
    for (let purged = 0; ;) {
      const reply = await this.connection.call(method.purgeSandboxReports, values, signal);
      purged += reply.purged;
      if (!reply.more) return purged;
    }
  }

  /** Totals the usage of the project's live and deleted sandboxes. */
  async total(options?: TotalFilter): Promise<UsageTotal> {
    const [total] = await this.totalsByLabel("", options);
    if (!total) throw new SandmeshError("the server gave no total");
    return total;
  }

  /** Like `total`, with one total for each value of the label `key`. */
  totalsByLabel(key: string, options?: TotalFilter): Promise<UsageTotal[]> {
    return this.#byLabel(key).all(options);
  }

  /** Returns one page of `totalsByLabel`. */
  totalsByLabelPage(key: string, options?: TotalFilter & PageOptions): Promise<Page<UsageTotal>> {
    return this.#byLabel(key).page(options);
  }

  /** Returns one total for each project that has a report. For operators. */
  totalsByProject(options?: CallOptions): Promise<UsageTotal[]> {
    return Lister.of(this.connection, method.listProjectUsageTotals, {}).all(options);
  }

  /** Returns one page of `totalsByProject`. */
  totalsByProjectPage(options?: PageOptions): Promise<Page<UsageTotal>> {
    return Lister.of(this.connection, method.listProjectUsageTotals, {}).page(options);
  }

  #byLabel(groupBy: string) {
    const filter = ({ labels }: TotalFilter) => ({ label: labelFilter(labels), groupBy });
    return Lister.of(this.connection, method.listUsageTotals, { labels: "object" }, filter);
  }
}
