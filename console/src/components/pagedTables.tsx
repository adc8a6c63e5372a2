import { Paged, Pager } from "./paging";
import { Table, type TableProps } from "./Table";

/** A table of rows that are all here, shown a page at a time. */
export function PagedTable<T>({ rows, ...table }: TableProps<T>) {
  return <Paged rows={rows}>{(page) => <Table {...table} rows={page} />}</Paged>;
}

interface PageProps<T> extends Omit<TableProps<T>, "rows"> {
  page: { items: readonly T[]; nextPageToken?: string | undefined };
}

/** A table of one page from the server, with the buttons that turn it. */
export function TablePage<T>({ page, ...table }: PageProps<T>) {
  return (
    <>
      <Table {...table} rows={page.items} />
      <Pager next={page.nextPageToken} />
    </>
  );
}
