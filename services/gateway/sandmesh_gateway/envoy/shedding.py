"""Has Envoy refuse the requests of a connection that floods the gateway with bad tokens.

A refusal in Python costs several times as much, and in the one event loop that every call shares.
Python still decides: once an address has sent too many, its next bad token gets a refusal that this
filter recognizes. From then on the filter refuses that connection's requests itself. It lets
through the tokens that it has seen succeed, and one other request in each period, until that one
succeeds or the connection has been silent for a period.

It marks connections and not addresses, since callers share those: on one machine, all are
127.0.0.1.
"""

import base64
import json

from sandmesh_common.errors import STATUS_DETAILS_KEY
from sandmesh_gateway import limits
from sandmesh_gateway.auth.budgets import too_many_bad_tokens

# A token's signature, and a little more. It tells tokens apart, and is not a credential.
_TOKEN_TAIL_BYTES = 96


def script() -> str:
    """The filter's Lua. Its tables last as long as Envoy's one worker thread."""
    status = too_many_bad_tokens().to_status()
    details = base64.b64encode(status.SerializeToString()).decode()
    return f"""
        local period, message = {limits.SHED_SECONDS * 1000}, {json.dumps(status.message)}

        -- A table that forgets everything when it is full.
        local function bounded(most)
          local self, added = {{items = {{}}}}, 0
          function self.put(key, value)
            if self.items[key] == nil then added = added + 1 end
            if added > most then self.items, added = {{}}, 1 end
            self.items[key] = value
          end
          return self
        end
        local shed_until = bounded({limits.MAX_CONNECTIONS})
        local valid = bounded({limits.MAX_CACHED_TOKENS})

        -- With the client's address, since a trusted proxy's connection carries many clients.
        local function connection(info)
          return info:downstreamDirectRemoteAddress() .. " " .. info:downstreamRemoteAddress()
        end

        local function refuse(handle)
          local kind = handle:headers():get("content-type") or ""
          if kind:sub(1, 16) ~= "application/grpc" then
            return handle:respond({{[":status"] = "429"}}, message)
          end
          handle:respond({{
            [":status"] = "200",
            ["grpc-status"] = "{status.code}",
            ["{STATUS_DETAILS_KEY}"] = "{details}",
          }}, message)
        end

        function envoy_on_request(handle)
          local info = handle:streamInfo()
          local token = (handle:headers():get("authorization") or ""):sub(-{_TOKEN_TAIL_BYTES})
          if not valid.items[token] then
            local key = connection(info)
            local deadline = shed_until.items[key]
            if deadline then
              local now = handle:timestamp()
              if now < deadline then return refuse(handle) end
              shed_until.items[key] = now < deadline + period and now + period or nil
              info:dynamicMetadata():set("shedding", "probe", true)
            end
          end
          info:dynamicMetadata():set("shedding", "token", token)
        end

        function envoy_on_response(handle)
          local info, headers = handle:streamInfo(), handle:headers()
          local passed = info:dynamicMetadata():get("shedding")
          if not passed then return end
          local status = headers:get(":status")
          if status:sub(1, 1) == "2" and (headers:get("grpc-status") or "0") == "0" then
            if passed.token ~= "" then valid.put(passed.token, true) end
            if passed.probe then shed_until.items[connection(info)] = nil end
            return
          end
          local text = headers:get("grpc-message")
          if status == "429" then
            local body = handle:body()
            text = body and body:getBytes(0, body:length())
          end
          if text and text:find(message, 1, true) then
            valid.items[passed.token] = nil
            shed_until.put(connection(handle:streamInfo()), handle:timestamp() + period)
          end
        end
    """
