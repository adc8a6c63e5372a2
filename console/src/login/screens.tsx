import { Button } from "../components/Button";
import { Dialog } from "../components/Dialog";
import { Card } from "../components/layout";
import { Loading } from "../components/Loaded";
import { useStore } from "../components/store";
import logo from "../logo.svg";
import { visible } from "../text/visible";
import { arrival } from "./arrival";
import { type Account, type Login, setLogin } from "./current";
import { LoginForm } from "./LoginForm";

export function LoginPage() {
  const { busy } = useStore(arrival);
  return (
    <main className="entrance">
      <title>Log in · Sandmesh</title>
      <div className="stack">
        <div className="brand">
          <img src={logo} alt="" width={32} height={32} />
          Sandmesh
        </div>
        <Card>
          {busy ? (
            <Loading>Logging you in…</Loading>
          ) : (
            <div className="card-body stack">
              <h1>Log in</h1>
              <LoginForm />
            </div>
          )}
        </Card>
      </div>
    </main>
  );
}

/** Asks for a new login over the view, which stays as it is. */
export function LoginEnded({ account }: { account: Account }) {
  return (
    <Dialog title="Your login has ended" narrow>
      <div className="dialog-body stack">
        <p className="muted">
          It expired or was revoked. Log in again to go on where you were, with all that you typed.
        </p>
        <LoginForm previous={account} />
        <Button look="quiet" onClick={() => setLogin(undefined)}>
          Log out instead
        </Button>
      </div>
    </Dialog>
  );
}

function Who({ account: { username, id, project } }: { account: Account }) {
  return (
    <>
      <strong>{visible(username ?? `the API key ${id}`)}</strong> in the project{" "}
      <strong>{visible(project)}</strong>
    </>
  );
}

/** Anyone can send a link that logs in to their own project, so a link never switches unasked. */
export function SwitchAccount({ present, offer }: { present: Account; offer: Login }) {
  const stay = () => arrival.set({});
  return (
    <Dialog title="Switch to another login?" onClose={stay}>
      <div className="dialog-body stack">
        <p>
          Your tabs belong to <Who account={present} />. This would log them all in as{" "}
          <Who account={offer.account} />, and drop what you typed in them.
        </p>
        <p className="muted">Switch only if you asked for this yourself.</p>
      </div>
      <div className="dialog-foot row end">
        <Button onClick={stay}>Stay</Button>
        <Button
          look="primary"
          onClick={() => {
            setLogin(offer);
            stay();
          }}
        >
          Switch
        </Button>
      </div>
    </Dialog>
  );
}
