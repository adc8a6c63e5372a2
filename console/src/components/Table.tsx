import type { ReactNode } from "react";

export interface Column<T> {
  name: string;
  cell: (row: T) => ReactNode;
  /** `main` names the row, `wrap` shares the spare width with it, and the others take their own. */
  kind?: "main" | "wrap" | "fit" | "number" | "actions";
  /** On a narrow screen, its cells are clear without its name. */
  plain?: boolean;
}

export interface TableProps<T> {
  label: string;
  rows: readonly T[];
  columns: readonly Column<T>[];
  keyOf: (row: T, index: number) => string | number;
  /** Shown in place of a table with no rows. */
  empty: ReactNode;
}

export function Table<T>({ label, rows, columns, keyOf, empty }: TableProps<T>) {
  if (!rows.length) return empty;
  return (
    <div className="table">
      <table aria-label={label}>
        <thead>
          <tr>
            {columns.map(({ name, kind }) => (
              <th key={name} scope="col" className={kind}>
                {kind === "actions" ? <span className="unseen">{name}</span> : name}
              </th>
            ))}
          </tr>
        </thead>
        <tbody>
          {rows.map((row, index) => (
            <tr key={keyOf(row, index)}>
              {columns.map(({ name, cell, kind = "fit", plain }) => (
                <td
                  key={name}
                  className={kind}
                  data-label={plain || kind === "main" || kind === "actions" ? undefined : name}
                >
                  {kind === "actions" ? <div className="row">{cell(row)}</div> : cell(row)}
                </td>
              ))}
            </tr>
          ))}
        </tbody>
      </table>
    </div>
  );
}
