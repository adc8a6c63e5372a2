import { ChevronLeft, ChevronRight } from "lucide-react";
import { type ReactNode, useState } from "react";

import { useAddress } from "./address";
import { Button } from "./Button";

/** Rows on one page: a screen or two, which is quick to fetch and to draw. */
export const PAGE_SIZE = 50;

interface ButtonsProps {
  back: (() => void) | undefined;
  forward: (() => void) | undefined;
  backName?: string;
  children?: ReactNode;
}

function Buttons({ back, forward, backName = "Previous", children }: ButtonsProps) {
  if (!back && !forward) return null;
  const turn = (move: (() => void) | undefined) => () => {
    move?.();
    scrollTo(0, 0);
  };
  return (
    <div className="card-foot row spread">
      <span className="muted small">{children}</span>
      <div className="row">
        <Button
          icon={ChevronLeft}
          refusal={back ? undefined : "This is the first page."}
          onClick={turn(back)}
        >
          {backName}
        </Button>
        <Button refusal={forward ? undefined : "This is the last page."} onClick={turn(forward)}>
          Next
          <ChevronRight />
        </Button>
      </div>
    </div>
  );
}

// Page tokens lead only forwards, so this remembers the way back.
const earlierPage = new Map<string, string>();

/** The paging arguments of a list whose page token is in the URL. */
export function usePage(pageSize = PAGE_SIZE) {
  return { pageSize, pageToken: useAddress().get("page") };
}

/** Turns the pages of a list that the server pages. */
export function Pager({ next }: { next: string | undefined }) {
  const address = useAddress();
  const current = address.get("page");
  const earlier = earlierPage.get(current);
  const forward = (page: string) => () => {
    earlierPage.set(page, current);
    address.set({ page });
  };
  return (
    <Buttons
      backName={current && earlier === undefined ? "First page" : "Previous"}
      back={
        current
          ? () => {
              address.set({ page: earlier });
            }
          : undefined
      }
      forward={next ? forward(next) : undefined}
    />
  );
}

/** Shows rows that are all in memory, a page at a time. */
export function Paged<T>({
  rows,
  children,
}: {
  rows: readonly T[];
  children: (page: T[]) => ReactNode;
}) {
  const [asked, setStart] = useState(0);
  const start = asked < rows.length ? asked : 0;
  const end = Math.min(start + PAGE_SIZE, rows.length);
  return (
    <>
      {children(rows.slice(start, end))}
      <Buttons
        back={
          start
            ? () => {
                setStart(start - PAGE_SIZE);
              }
            : undefined
        }
        forward={
          end < rows.length
            ? () => {
                setStart(end);
              }
            : undefined
        }
      >
        {start + 1}–{end} of {rows.length.toLocaleString("en")}
      </Buttons>
    </>
  );
}
