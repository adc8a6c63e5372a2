import { Compass } from "lucide-react";
import { Component, type ComponentProps, type ReactNode } from "react";
import { Link, Redirect, Route, Switch, useLocation } from "wouter";

import { Button } from "../components/Button";
import { Card, Empty, Page } from "../components/layout";
import { Notice, messageOf } from "../components/Notice";
import { Audit } from "../project/Audit";
import { Keys } from "../project/Keys";
import { Policies } from "../project/Policies";
import { Secrets } from "../project/Secrets";
import { Workers } from "../project/Workers";
import { Report } from "../reports/Report";
import { Reports } from "../reports/Reports";
import { Sandboxes } from "../sandboxes/Sandboxes";
import { SandboxPage } from "../sandboxes/SandboxPage";
import { BuildPage } from "../templates/BuildPage";
import { Templates } from "../templates/Templates";

interface BoundaryProps {
  path: string;
  children: ReactNode;
}

/** Keeps a screen that breaks from taking the navigation with it. */
class Boundary extends Component<BoundaryProps, { message?: string }> {
  override state: { message?: string } = {};

  static getDerivedStateFromError(error: unknown) {
    return { message: messageOf(error) };
  }

  override componentDidUpdate({ path }: BoundaryProps) {
    if (path !== this.props.path) this.setState({ message: undefined });
  }

  override render() {
    if (this.state.message === undefined) return this.props.children;
    const reload = <Button onClick={() => location.reload()}>Reload</Button>;
    return (
      <Page title="This screen failed" about="If Sandmesh was just upgraded, a reload mends it.">
        <Notice tone="bad" action={reload}>
          {this.state.message}
        </Notice>
      </Page>
    );
  }
}

export function Screens() {
  const [path] = useLocation();
  return (
    <Boundary path={path}>
      <Switch>
        <Route path="/">
          <Redirect to="/sandboxes" replace />
        </Route>
        <Route path="/sandboxes" component={Sandboxes} />
        <Route<ComponentProps<typeof SandboxPage>> path="/sandboxes/:id/:tab?/:item?">
          {(params) => <SandboxPage key={params.id} {...params} />}
        </Route>
        <Route path="/reports" component={Reports} />
        <Route path="/reports/:id">{({ id }) => <Report key={id} id={id} />}</Route>
        <Route path="/templates" component={Templates} />
        <Route path="/templates/builds/:id">{({ id }) => <BuildPage key={id} id={id} />}</Route>
        <Route path="/policies" component={Policies} />
        <Route path="/secrets" component={Secrets} />
        <Route path="/keys" component={Keys} />
        <Route path="/workers" component={Workers} />
        <Route path="/audit" component={Audit} />
        <Route>
          <Page title="Not found">
            <Card>
              <Empty
                icon={Compass}
                title="The console has no such screen"
                action={
                  <Link className="button" href="/sandboxes">
                    Go to the sandboxes
                  </Link>
                }
              />
            </Card>
          </Page>
        </Route>
      </Switch>
    </Boundary>
  );
}
