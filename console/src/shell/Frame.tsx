import {
  Box,
  FileText,
  KeyRound,
  Layers,
  LockKeyhole,
  LogOut,
  type LucideIcon,
  Menu,
  ScrollText,
  Server,
  Shield,
  X,
} from "lucide-react";
import { type ReactNode, useEffect, useRef, useState } from "react";
import { Link, useLocation } from "wouter";

import { Button } from "../components/Button";
import { messageOf } from "../components/Notice";
import { toast } from "../components/Toasts";
import { logOut } from "../login/current";
import logo from "../logo.svg";
import { useServer } from "../server/context";
import { sentence } from "../text/format";
import { visible } from "../text/visible";
import { ThemeChoice } from "./theme";

const MENU: Record<string, [path: string, name: string, icon: LucideIcon][]> = {
  "": [
    ["/sandboxes", "Sandboxes", Box],
    ["/reports", "Reports", FileText],
    ["/templates", "Templates", Layers],
  ],
  Access: [
    ["/policies", "Policies", Shield],
    ["/secrets", "Secrets", LockKeyhole],
    ["/keys", "API keys", KeyRound],
  ],
  Operations: [
    ["/workers", "Workers", Server],
    ["/audit", "Audit log", ScrollText],
  ],
};

function Account() {
  const { username, role, operator, project } = useServer().account;
  const leave = () =>
    logOut().catch((error: unknown) => {
      toast(
        `This browser has forgotten your login, but could not revoke it: ${messageOf(error)}`,
        "bad",
      );
    });
  return (
    <div className="account" role="group" aria-label="Account">
      <div className="stack tight">
        <strong className="clamp">{visible(username ?? "API key")}</strong>
        <span className="muted small">
          {role && `${operator ? "Operator" : sentence(role)} · `}project {visible(project)}
        </span>
      </div>
      <div className="row spread">
        <ThemeChoice />
        <Button look="quiet" icon={LogOut} label="Log out" onClick={leave} />
      </div>
    </div>
  );
}

/** The navigation around a screen. */
export function Frame({ children }: { children: ReactNode }) {
  const [path] = useLocation();
  const [isOpen, setOpen] = useState(false);
  const main = useRef<HTMLElement>(null);
  // A sandbox's tabs are one screen, so moving between them leaves the focus on the tabs.
  const screen = path.split("/", 3).join("/");
  const lastScreen = useRef(screen);
  useEffect(() => {
    if (lastScreen.current !== screen && lastScreen.current !== "/") main.current?.focus();
    lastScreen.current = screen;
    scrollTo(0, 0);
  }, [screen]);

  return (
    <div className="shell">
      <a
        className="skip"
        href="#content"
        onClick={(event) => {
          event.preventDefault();
          main.current?.focus();
        }}
      >
        Skip to content
      </a>
      <header className="sidebar">
        <div className="sidebar-content">
          <div className="row spread">
            <Link className="brand" href="/sandboxes">
              <img src={logo} alt="" width={26} height={26} />
              Sandmesh
            </Link>
            <Button
              className="menu-toggle"
              look="quiet"
              icon={isOpen ? X : Menu}
              label="Menu"
              aria-expanded={isOpen}
              onClick={() => setOpen(!isOpen)}
            />
          </div>
          <div className={isOpen ? "menu open" : "menu"}>
            <nav aria-label="Screens">
              {Object.entries(MENU).map(([heading, links]) => (
                <div key={heading}>
                  {heading && <div className="menu-heading">{heading}</div>}
                  {links.map(([href, name, Icon]) => (
                    <Link
                      key={href}
                      href={href}
                      aria-current={path.startsWith(href) ? "page" : undefined}
                      onClick={() => setOpen(false)}
                    >
                      <Icon />
                      {name}
                    </Link>
                  ))}
                </div>
              ))}
            </nav>
            <Account />
          </div>
        </div>
      </header>
      <div>
        <main ref={main} id="content" className="view" tabIndex={-1}>
          {children}
        </main>
      </div>
    </div>
  );
}
