/** `client.templates`: builds, reads, deletes and restricts templates. */

import { Call } from "../calls/call.js";
import { metadataOf, signalOf, type Connection } from "../calls/connection.js";
import { Lister } from "../calls/paging.js";
import { Stream } from "../calls/stream.js";
import { InvalidArgumentError, SandmeshError } from "../errors.js";
import { TemplateSchema, TemplateService } from "../gen/sandmesh/v1/templates_pb.js";
import { checked, checkText, checkValue, invalid } from "../messages/checks.js";
import { FIRST_USE, imagePull } from "../messages/parts.js";
import { toRecord } from "../messages/to-record.js";
import type { CallOptions, EtagOptions, FirstUseOptions, Page, PageOptions } from "../options.js";
import type { Build, Bytes, Template, TemplateRestriction } from "../records/index.js";
import { followLog, noteLog, readLog, sendWhenBuilt } from "./build-logs.js";
import type { BuildOptions, DockerfileOptions } from "./build-options.js";
import { beginBuild, cancelBuild, checkDockerfile, DOCKERFILE } from "./building.js";
import { Collection } from "./collection.js";

const { method } = TemplateService;

export interface NameFilter extends CallOptions {
  /** Only those of this name, with any tag. */
  name?: string;
}
const byName = ({ name }: NameFilter) => ({ name });

export interface LogOptions extends CallOptions {
  /** The byte to start at; 0 by default. */
  offset?: number;
  /** With `false`, it ends with the log so far, and not with the build. */
  follow?: boolean;
}

/** `client.templates`: the project's templates and the built-in ones, by name or digest. */
export class Templates extends Collection<Template, NameFilter> {
  /** @internal */
  constructor(connection: Connection) {
    super(connection, Lister.of(connection, method.listTemplates, { name: "string" }, byName));
  }

  async get(name: string, options?: CallOptions): Promise<Template> {
    return this.connection.fetch(method.getTemplate, { name }, signalOf(options));
  }

  /** Builds a template, and points `name` or `name:tag` at it. Aborting cancels the build. */
  async build(name: string, options: BuildOptions): Promise<Template> {
    const { connection } = this;
    const operation = await beginBuild(connection, name, options);
    const { buildId } = metadataOf(operation);
    const { onLog, signal } = options;
    try {
      if (onLog) await followLog(connection, buildId, onLog, signal);
      return toRecord(TemplateSchema, await connection.resultOf(operation, TemplateSchema, signal));
    } catch (error) {
      if (error instanceof SandmeshError && !signal?.aborted) noteLog(error, buildId);
      else await cancelBuild(connection, () => operation, error);
      throw error;
    }
  }

  /** Starts a build like `build`, and returns its id for `logs`, `getBuild` and `cancel`. */
  async startBuild(name: string, options: BuildOptions): Promise<string> {
    return metadataOf(await beginBuild(this.connection, name, options)).buildId;
  }

  /**
   * Returns the template that a create would use, and builds it if this is its first use.
   *
   * Give a template's `name`, such as `docker`, or an `image`. A built-in template is also booted,
   * so that the first create of its default size is quick.
   */
  async prepare(options: CallOptions & FirstUseOptions & { name?: string }): Promise<Template> {
    const { name, image, onLog, signal } = checked(options, { ...FIRST_USE, name: "string" });
    if ((name === undefined) === (image === undefined)) {
      throw new InvalidArgumentError("give a template's name or an image");
    }
    const call = Call.to(method.prepareTemplate, { name, image, pull: imagePull(options) });
    return toRecord(TemplateSchema, await sendWhenBuilt(this.connection, call, onLog, signal));
  }

  /**
   * Rejects with all of a Dockerfile's mistakes, and builds nothing.
   *
   * No image is read and nothing is uploaded, so a mistake that depends on either is not found.
   */
  async check(options: DockerfileOptions): Promise<void> {
    await checkDockerfile(this.connection, checked(options, DOCKERFILE));
  }

  /** Yields the log of a build, given its id or the name of the template that it made. */
  logs(build: string, options: LogOptions = {}): Stream<Bytes> {
    checked(options, { offset: "integer", follow: "boolean" });
    checkText("build", build);
    const { connection } = this;
    const idOf = async (signal: AbortSignal) =>
      build.startsWith("bld_") ? build : (await this.get(build, { signal })).provenance?.buildId;
    return new Stream(options.signal, async function* (signal) {
      const buildId = await idOf(signal);
      if (!buildId) throw invalid("build", `${build} is built in, and has no log`);
      yield* readLog(connection, buildId, { ...options, signal });
    });
  }

  /** Stops a running build. */
  async cancel(buildId: string, options?: CallOptions): Promise<void> {
    await this.connection.call(method.cancelBuild, { buildId }, signalOf(options));
  }

  /** Returns a build of the last 7 days. */
  async getBuild(buildId: string, options?: CallOptions): Promise<Build> {
    return this.connection.fetch(method.getBuild, { buildId }, signalOf(options));
  }

  /** Returns the builds of the last 7 days, newest first. */
  builds(options?: NameFilter): Promise<Build[]> {
    return this.#builds().all(options);
  }

  /** Returns one page of `builds`. */
  buildsPage(options?: NameFilter & PageOptions): Promise<Page<Build>> {
    return this.#builds().page(options);
  }

  /** Points more names at a template. */
  async tag(
    name: string,
    newNames: string | readonly string[],
    options?: CallOptions,
  ): Promise<Template> {
    const values = { name, newNames: [newNames].flat() };
    return this.connection.fetch(method.tagTemplate, values, signalOf(options));
  }

  /** Deletes a name, or a digest with all its names. Sandboxes and snapshots are unaffected. */
  async delete(name: string, options?: CallOptions): Promise<void> {
    await this.connection.call(method.deleteTemplate, { name }, signalOf(options));
  }

  /** Returns which template digests new sandboxes may use, as set by `restrict`. */
  async restriction(options?: CallOptions): Promise<TemplateRestriction> {
    return this.connection.fetch(method.getTemplateRestriction, {}, signalOf(options));
  }

  /** Allows new sandboxes only of these digests; `null` allows any. Needs an admin's login. */
  async restrict(
    digests: readonly string[] | null,
    options: EtagOptions = {},
  ): Promise<TemplateRestriction> {
    checkValue("digests", digests, ["list", "null"]);
    const { etag, signal } = checked(options, { etag: "string" });
    const values = { enforced: digests !== null, digests, etag };
    return this.connection.fetch(method.setTemplateRestriction, values, signal);
  }

  #builds() {
    return Lister.of(this.connection, method.listBuilds, { name: "string" }, byName);
  }
}
