/** Logins that come in the address: a link's ticket, or an OIDC provider's answer. */

import type { AccessToken } from "sandmesh";

import { messageOf } from "../components/Notice";
import { Store } from "../components/store";
import { toast } from "../components/Toasts";
import { connect } from "../server/outage";
import { type Login, identify, login, setLogin } from "./current";
import { CALLBACK_PATH, finishOidc } from "./oidc";

interface Arrival {
  busy?: boolean;
  failure?: { title: string; message: string };
  /** Someone else's login, which replaces the present one only on request. */
  offer?: Login;
}

export const arrival = new Store<Arrival>({});

async function arrive(
  title: string,
  exchange: () => Promise<{ token: AccessToken; inNewTab?: boolean }>,
) {
  arrival.set({ busy: true });
  try {
    const { token, inNewTab } = await exchange();
    const [next, present] = [await identify(token), login.get()];
    if (present && present.account.id !== next.account.id) return arrival.set({ offer: next });
    setLogin(next);
    arrival.set({});
    if (inNewTab) close();
  } catch (error) {
    const message = messageOf(error);
    if (login.get()?.token) toast(`${title}: ${message}`, "bad");
    arrival.set(login.get()?.token ? {} : { failure: { title, message } });
  }
}

function takeTicket() {
  const ticket = new URLSearchParams(location.hash.slice(1)).get("ticket");
  if (ticket === null) return;
  history.replaceState(null, "", location.pathname + location.search);
  void arrive("This link did not log you in", async () => ({
    token: await connect().loginWithTicket(ticket),
  }));
}

export function watchArrivals(): void {
  if (location.pathname === CALLBACK_PATH) void arrive("Single sign-on failed", finishOidc);
  else takeTicket();
  addEventListener("hashchange", takeTicket);
}
