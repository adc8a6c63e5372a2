import { ChevronLeft, type LucideIcon } from "lucide-react";
import { Fragment, type ReactNode } from "react";
import { Link } from "wouter";

interface PageProps {
  title: string;
  badge?: ReactNode;
  about?: ReactNode;
  back?: { href: string; name: string };
  actions?: ReactNode;
  children: ReactNode;
}

/** A screen, with its heading and the title of its browser tab. */
export function Page({ title, badge, about, back, actions, children }: PageProps) {
  return (
    <div className="stack">
      <title>{`${title} · Sandmesh`}</title>
      <div className="page-heading">
        <div className="stack tight">
          {back && <BackLink {...back} />}
          <div className="row">
            <h1>{title}</h1>
            {badge}
          </div>
          {about && <p className="muted">{about}</p>}
        </div>
        {actions && <div className="row">{actions}</div>}
      </div>
      {children}
    </div>
  );
}

export function BackLink({ href, name }: { href: string; name: string }) {
  return (
    <Link className="back" href={href}>
      <ChevronLeft />
      {name}
    </Link>
  );
}

interface CardProps {
  title?: string;
  /** In place of a title. */
  heading?: ReactNode;
  actions?: ReactNode;
  children: ReactNode;
}

export function Card({ title, heading, actions, children }: CardProps) {
  return (
    <section className="card" aria-label={title}>
      {(title ?? heading) && (
        <div className="card-heading">
          {heading ?? <h2>{title}</h2>}
          {actions && <div className="row">{actions}</div>}
        </div>
      )}
      {children}
    </section>
  );
}

interface EmptyProps {
  icon: LucideIcon;
  title: string;
  action?: ReactNode;
  children?: ReactNode;
}

/** Says why there is nothing to show, and what to do next. */
export function Empty({ icon: Icon, title, action, children }: EmptyProps) {
  return (
    <div className="empty">
      <Icon />
      <h2>{title}</h2>
      {children && <p>{children}</p>}
      {action && <div className="row">{action}</div>}
    </div>
  );
}

/** Names with their values. One without a value is left out. */
export function Facts({ of }: { of: Record<string, ReactNode> }) {
  return (
    <dl className="facts">
      {Object.entries(of).map(([name, value]) =>
        value ? (
          <Fragment key={name}>
            <dt>{name}</dt>
            <dd>{value}</dd>
          </Fragment>
        ) : null,
      )}
    </dl>
  );
}

/** A row of large numbers. */
export function Figures({ of }: { of: Record<string, string> }) {
  return (
    <dl className="figures">
      {Object.entries(of).map(([name, value]) => (
        <div key={name}>
          <dt>{name}</dt>
          <dd>{value}</dd>
        </div>
      ))}
    </dl>
  );
}
