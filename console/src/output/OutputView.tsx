import { ArrowDown } from "lucide-react";
import { useMemo, useRef, useState } from "react";

import { Button } from "../components/Button";
import { useStore } from "../components/store";
import { toBlocks } from "./blocks";
import type { Tail, TailView } from "./tail";

// Within this of the end, the view follows new output.
const FOLLOW_PIXELS = 24;

interface Props {
  label: string;
  tail: Tail;
  /** Shown while there is no output. */
  placeholder: string;
}

/** The end of an output, as text. It holds still while the reader has scrolled back. */
export function OutputView({ label, tail, placeholder }: Props) {
  const latest = useStore(tail.view);
  const [held, setHeld] = useState<TailView>();
  const scroller = useRef<HTMLDivElement>(null);
  const view = held ?? latest;
  const content = useMemo(() => {
    const { blocks, cut } = toBlocks(view.pieces);
    return (
      <div>
        {(cut || view.cut) && (
          <pre className="remark">Only the end is shown. The download has all that is kept.</pre>
        )}
        {!blocks.length && <pre className="remark">{placeholder}</pre>}
        {blocks.map((spans, block) => (
          <pre key={block}>
            {spans.map((span, index) => (
              <span key={index} className={span.className}>
                {span.text}
              </span>
            ))}
          </pre>
        ))}
      </div>
    );
  }, [view, placeholder]);
  return (
    <div className="screen">
      <div
        ref={scroller}
        className="output"
        role="region"
        aria-label={label}
        tabIndex={0}
        onScroll={(event) => {
          setHeld(event.currentTarget.scrollTop < -FOLLOW_PIXELS ? view : undefined);
        }}
      >
        {content}
      </div>
      {view !== latest && (
        <Button icon={ArrowDown} onClick={() => scroller.current?.scrollTo(0, 0)}>
          New output
        </Button>
      )}
    </div>
  );
}
