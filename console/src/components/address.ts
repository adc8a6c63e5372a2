import { navigate, useSearch } from "wouter/use-browser-location";

type Changes = Record<string, string | readonly string[] | undefined>;

/** A view's settings, kept in the query of its URL. A change returns to the first page. */
export function useAddress() {
  // The router's own `useSearchParams` decodes twice, and so takes the file `%41` for `A`.
  const params = new URLSearchParams(useSearch());
  return {
    get: (name: string) => params.get(name) ?? "",
    all: (name: string) => params.getAll(name),
    set: (changes: Changes, options?: { replace: boolean }) => {
      const next = new URLSearchParams(params);
      next.delete("page");
      for (const [name, value] of Object.entries(changes)) {
        next.delete(name);
        for (const each of [value ?? []].flat()) if (each) next.append(name, each);
      }
      navigate(location.pathname + (next.size ? `?${next.toString()}` : ""), options);
    },
  };
}

/** Adds a query to a path. */
export function withQuery(path: string, query: Record<string, string>): string {
  return `${path}?${new URLSearchParams(query).toString()}`;
}
