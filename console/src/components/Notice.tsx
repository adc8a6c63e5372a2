import { CircleAlert, CircleCheck, Info, TriangleAlert } from "lucide-react";
import type { ReactNode } from "react";

import { shorten, visibleLines } from "../text/visible";

export type Tone = "good" | "warn" | "bad" | "info" | "plain";

const ICONS = { good: CircleCheck, warn: TriangleAlert, bad: CircleAlert, info: Info, plain: Info };
// An error may quote a guest.
const MAX_MESSAGE_CHARACTERS = 4000;

interface Props {
  tone: Tone;
  title?: string;
  action?: ReactNode;
  children: ReactNode;
}

export function Notice({ tone, title, action, children }: Props) {
  const Icon = ICONS[tone];
  return (
    <div className={`notice tone-${tone}`} role={tone === "bad" ? "alert" : undefined}>
      <Icon />
      <div className="row">
        <div className="notice-text">
          {title && <strong>{title}</strong>}
          {children}
        </div>
        {action}
      </div>
    </div>
  );
}

/** An error's message, made safe to show. */
export function messageOf(error: unknown): string {
  const hasMessage = typeof error === "object" && error !== null && "message" in error;
  const message = String(hasMessage ? error.message : error);
  return visibleLines(shorten(message, MAX_MESSAGE_CHARACTERS));
}
