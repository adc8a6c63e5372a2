/** Supplies tokens for the management plane. */

import { timestampDate } from "@bufbuild/protobuf/wkt";
import { ConfigurationError, type AuthenticationError } from "../errors.js";
import { TokenService } from "../gen/sandmesh/v1/tokens_pb.js";
import { KEY_EXCHANGE_MS } from "../limits.js";
import { checkValue } from "../messages/checks.js";
import { Scope, SingleFlight, until, type Signal } from "./aborting.js";
import { Call } from "./call.js";
import { renewTime, type Credential, type Grant } from "./retries.js";
import type { Transport } from "./transport.js";

export interface ManagementCredential extends Credential {
  /** Returns text that changes when the caller swaps one login for another. */
  login(signal: Signal): Promise<string>;
}

/** Exchanges an API key for a service token, and again whenever that is about to expire. */
export class KeyCredential implements ManagementCredential {
  readonly #transport: Transport;
  readonly #apiKey: string;
  readonly #advice: string;
  readonly #exchange = new SingleFlight<Grant>();
  #held: (Grant & { renewTime: number }) | undefined;

  constructor(transport: Transport, apiKey: string, advice: string) {
    this.#transport = transport;
    this.#apiKey = apiKey;
    this.#advice = advice;
  }

  login(): Promise<string> {
    return Promise.resolve("");
  }

  async grant(signal: Signal): Promise<Grant> {
    if (!this.#apiKey) throw new ConfigurationError(`no API key: ${this.#advice}`);
    if (this.#held && Date.now() < this.#held.renewTime) return this.#held;
    return this.#exchange.run(signal, async (shared) => {
      const call = Call.to(TokenService.method.exchangeApiKey, { apiKey: this.#apiKey });
      const scope = new Scope(shared);
      const reply = await scope.run(() =>
        this.#transport.once(call, { token: "" }, scope, KEY_EXCHANGE_MS),
      );
      const expireTime = reply.expireTime ? timestampDate(reply.expireTime) : new Date();
      return (this.#held = { token: reply.accessToken, renewTime: renewTime(expireTime) });
    });
  }

  replace(refused: Grant): Promise<boolean> {
    if (this.#held?.token === refused.token) this.#held = undefined;
    return Promise.resolve(true);
  }
}

type Supplier = (refused?: AuthenticationError) => string | Promise<string>;

/** Uses a login's token as the caller gives it. */
export class LoginCredential implements ManagementCredential {
  readonly #supply: Supplier;

  constructor(token: string | Supplier) {
    this.#supply = typeof token === "string" ? () => token : token;
  }

  async login(signal: Signal, refused?: AuthenticationError): Promise<string> {
    const token = await until(signal, this.#supply(refused));
    checkValue("accessToken", token, "string");
    return token.trim();
  }

  async grant(signal: Signal): Promise<Grant> {
    const token = await this.login(signal);
    if (!token) throw new ConfigurationError("accessToken is empty; log in first");
    return { token };
  }

  async replace(refused: Grant, error: AuthenticationError, _: boolean, signal: Signal) {
    const token = await this.login(signal, error);
    return token !== "" && token !== refused.token;
  }
}
