import { useEffect, useRef, useState } from "react";
import { type OidcProvider, UnavailableError } from "sandmesh";

import { Button } from "../components/Button";
import { TextField } from "../components/fields";
import { Notice } from "../components/Notice";
import { useStore } from "../components/store";
import { useSubmit } from "../components/useSubmit";
import { connect } from "../server/outage";
import { arrival } from "./arrival";
import { type Account, identify, setLogin } from "./current";
import { beginOidc } from "./oidc";

const RETRY_MS = 2000;

function useProvider() {
  const [provider, setProvider] = useState<OidcProvider>();
  useEffect(() => {
    const client = connect();
    let retry: ReturnType<typeof setTimeout> | undefined;
    const ask = () =>
      void client.oidcProvider().then(setProvider, (error: unknown) => {
        // Any other error is the answer of a deployment without a provider.
        if (error instanceof UnavailableError) retry = setTimeout(ask, RETRY_MS);
      });
    ask();
    return () => {
      clearTimeout(retry);
      client.close();
    };
  }, []);
  return provider;
}

/** The ways to log in. `previous` is the account whose login has just ended over a view. */
export function LoginForm({ previous }: { previous?: Account }) {
  const provider = useProvider();
  const { failure } = useStore(arrival);
  const project = useRef<HTMLInputElement>(null);
  const { submit, busy, error } = useSubmit(async (values) => {
    arrival.set({});
    const options = { project: values.text("project") };
    const token = await connect().login(values.text("username"), values.exact("password"), options);
    setLogin(await identify(token));
  });
  return (
    <form className="stack" onSubmit={submit}>
      {failure && (
        <Notice tone="bad" title={failure.title}>
          {failure.message}
        </Notice>
      )}
      <TextField
        label="Username"
        name="username"
        autoComplete="username"
        defaultValue={previous?.username}
        required
        autoFocus
      />
      <TextField
        label="Password"
        name="password"
        type="password"
        autoComplete="current-password"
        required
      />
      <TextField
        ref={project}
        label="Project"
        name="project"
        defaultValue={previous?.project ?? "default"}
        required
      />
      {error && <Notice tone="bad">{error}</Notice>}
      <Button type="submit" look="primary" busy={busy}>
        Log in
      </Button>
      {provider && (
        <>
          <div className="divider">or</div>
          <Button
            onClick={() => beginOidc(provider, project.current?.value.trim() ?? "", !!previous)}
          >
            Log in with single sign-on
          </Button>
        </>
      )}
      <p className="muted small">
        For a link that needs no password, run <code className="nowrap">sandmesh console</code>
        {previous ? " and open it in another tab." : "."}
      </p>
    </form>
  );
}
