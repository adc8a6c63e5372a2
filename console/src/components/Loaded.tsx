import type { UseQueryResult } from "@tanstack/react-query";
import type { ReactNode } from "react";

import { Button } from "./Button";
import { Notice, messageOf } from "./Notice";

export function Loading({ children }: { children?: ReactNode }) {
  return (
    <div className="loading" role="status" aria-label="Loading">
      {children}
      <i />
      <i />
      <i />
    </div>
  );
}

interface Props<T> {
  query: UseQueryResult<T>;
  /** Says what takes so long. */
  waiting?: string;
  children: (data: T) => ReactNode;
}

/** Shows a query's data, its error, or that it is loading. An error does not hide older data. */
export function Loaded<T>({ query, waiting, children }: Props<T>) {
  const { data, error } = query;
  return (
    <>
      {error && (
        <Notice
          tone="bad"
          title={data === undefined ? "This could not be loaded" : "This may be out of date"}
          action={<Button onClick={() => query.refetch()}>Try again</Button>}
        >
          {messageOf(error)}
        </Notice>
      )}
      {data !== undefined ? children(data) : !error && <Loading>{waiting}</Loading>}
    </>
  );
}
