/** Reads lists, a page at a time or whole. */

import type { DescMessage, Message, MessageShape } from "@bufbuild/protobuf";
import { FULL_PAGE } from "../limits.js";
import { checked, type Shape } from "../messages/checks.js";
import type { Values } from "../messages/to-message.js";
import { toRecord, type RecordOf } from "../messages/to-record.js";
import type { CallOptions, Page, PageOptions } from "../options.js";
import type { Method } from "./call.js";
import type { Connection } from "./connection.js";

type ItemOf<M> = { [K in keyof M]: M[K] extends (infer Item)[] ? Item : never }[Exclude<
  keyof M,
  keyof Message
>];

export const PAGE: Shape<PageOptions> = { pageSize: "integer", pageToken: "string" };

export function pageOf<T>(items: T[], nextPageToken: string | undefined): Page<T> {
  return nextPageToken ? { items, nextPageToken } : { items };
}

/** Returns the records of a reply to a list call, whose first field has its items. */
export function toPage<O extends DescMessage>(
  schema: O,
  reply: MessageShape<O>,
): Page<RecordOf<ItemOf<MessageShape<O>>>> {
  const field = schema.fields.find(({ number }) => number === 1);
  const values = reply as unknown as Record<string, Message[]> & { nextPageToken?: string };
  const items = values[field?.localName ?? ""] ?? [];
  const records = items.map((item) => toRecord(field?.message as DescMessage, item));
  return pageOf(records as RecordOf<ItemOf<MessageShape<O>>>[], values.nextPageToken);
}

/** Yields the pages that `fetch` gives, from the first to the last. */
export async function* pages<P extends { nextPageToken?: string }>(
  fetch: (position: PageOptions) => Promise<P>,
): AsyncGenerator<P, void> {
  let pageToken: string | undefined;
  do {
    const page = await fetch({ pageSize: FULL_PAGE, pageToken });
    yield page;
    pageToken = page.nextPageToken;
  } while (pageToken);
}

/** One list, with the filters `F`. */
export class Lister<T, F extends CallOptions = CallOptions> {
  readonly #shape: Shape<F>;
  readonly #fetch: (options: F & PageOptions) => Promise<Page<T>>;

  constructor(shape: Shape<F>, fetch: (options: F & PageOptions) => Promise<Page<T>>) {
    this.#shape = shape;
    this.#fetch = fetch;
  }

  /** Makes the lister of a method. `filter` gives the request's fields other than the page's. */
  static of<I extends DescMessage, O extends DescMessage, F extends CallOptions = CallOptions>(
    connection: Connection,
    method: Method<I, O>,
    shape: NoInfer<Shape<F>>,
    filter: (options: F) => NoInfer<Values<I>> = () => ({}),
  ) {
    return new Lister<RecordOf<ItemOf<MessageShape<O>>>, F>(shape, async (options) => {
      const { pageSize, pageToken, signal } = options;
      const values = { ...filter(options), pageSize, pageToken };
      return toPage(method.output, await connection.call(method, values, signal));
    });
  }

  async page(options = {} as F & PageOptions): Promise<Page<T>> {
    return this.#fetch(checked(options, { ...this.#shape, ...PAGE }));
  }

  async *each(options = {} as F): AsyncGenerator<T, void> {
    checked(options, this.#shape);
    for await (const page of pages((at) => this.#fetch({ ...options, ...at }))) yield* page.items;
  }

  async all(options?: F): Promise<T[]> {
    const items = [];
    for await (const item of this.each(options)) items.push(item);
    return items;
  }
}
