import { LoaderCircle } from "lucide-react";
import { Router } from "wouter";

import { DialogHost } from "../components/Dialog";
import { useStore } from "../components/store";
import { Toasts } from "../components/Toasts";
import { arrival } from "../login/arrival";
import { login } from "../login/current";
import { LoginEnded, LoginPage, SwitchAccount } from "../login/screens";
import { ServerProvider } from "../server/context";
import { outage } from "../server/outage";
import { Frame } from "./Frame";
import { Screens } from "./Screens";

function OutageBanner() {
  const origin = useStore(outage);
  const what = origin === location.origin ? "The gateway" : `The gateway’s data plane, ${origin},`;
  return (
    <div className="outage" role="status">
      {origin && (
        <p>
          <LoaderCircle className="spin" />
          {what} is not answering. Reconnecting; what you type is kept.
        </p>
      )}
    </div>
  );
}

export function App() {
  const current = useStore(login);
  const { offer, busy } = useStore(arrival);
  return (
    <Router base="/console">
      <OutageBanner />
      {current ? (
        <ServerProvider key={current.account.id} account={current.account}>
          <DialogHost>
            <Frame>
              <Screens />
            </Frame>
          </DialogHost>
          {!current.token && !busy && <LoginEnded account={current.account} />}
          {offer && <SwitchAccount present={current.account} offer={offer} />}
        </ServerProvider>
      ) : (
        <LoginPage />
      )}
      <Toasts />
    </Router>
  );
}
