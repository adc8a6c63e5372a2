/** What every kind of resource that can be listed has in common. */

import type { Connection } from "../calls/connection.js";
import type { Lister } from "../calls/paging.js";
import type { CallOptions, Page, PageOptions } from "../options.js";

/** Resources of one kind, which the filters `F` select from. */
export class Collection<T, F extends CallOptions = CallOptions> {
  readonly #connection: Connection;
  readonly #lister: Lister<T, F>;

  /** @internal */
  constructor(connection: Connection, lister: Lister<T, F>) {
    this.#connection = connection;
    this.#lister = lister;
  }

  /** Returns them all, oldest first unless their kind says otherwise. */
  list(options?: F): Promise<T[]> {
    return this.#lister.all(options);
  }

  /** Returns one page of `list`. */
  page(options?: F & PageOptions): Promise<Page<T>> {
    return this.#lister.page(options);
  }

  /** @internal */
  protected get connection(): Connection {
    return this.#connection;
  }
}
