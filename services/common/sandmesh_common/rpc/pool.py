"""Keeps a channel to each address that is in use, and closes the others.

Workers come and go, and a channel to one that has gone would dial it for ever.
"""

import asyncio
import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, cast
from weakref import WeakSet

import grpc

# A channel closes after one to two of these without a call, so few calls pay for a handshake.
IDLE_SECONDS = 300.0


@dataclass
class _Entry:
    """An open channel and its calls."""

    channel: grpc.aio.Channel
    calls: WeakSet[grpc.aio.Call] = field(default_factory=WeakSet)
    # It had an open call at the last sweep, or has been asked for since.
    used: bool = True


class ChannelPool:
    """Opens channels with `dial` as they are needed. One with an open call is never closed."""

    def __init__(self, dial: Callable[[str], grpc.aio.Channel]) -> None:
        self._dial = dial
        self._entries: dict[str, _Entry] = {}
        self._closed = False
        self._sweeper = asyncio.create_task(self._sweep())

    def get(self, address: str) -> grpc.aio.Channel:
        """Returns a channel that may be kept for any time, since it reconnects when it is used."""
        self._use(address)
        return cast(grpc.aio.Channel, _PooledChannel(functools.partial(self._use, address)))

    async def close(self) -> None:
        """Closes every channel, and so cancels their calls."""
        self._closed = True
        self._sweeper.cancel()
        await asyncio.wait([self._sweeper])
        await asyncio.gather(*(entry.channel.close() for entry in self._entries.values()))

    def _use(self, address: str) -> _Entry:
        if self._closed:
            raise grpc.aio.UsageError("the channel is closed")
        if (entry := self._entries.get(address)) is None:
            entry = self._entries[address] = _Entry(self._dial(address))
        entry.used = True
        return entry

    async def _sweep(self) -> None:
        while True:
            await asyncio.sleep(IDLE_SECONDS)
            for address, entry in list(self._entries.items()):
                has_calls = not all(call.done() for call in entry.calls)
                if entry.used or has_calls:
                    entry.used = has_calls
                else:
                    del self._entries[address]
                    await entry.channel.close()


class _PooledChannel:
    """Makes each call on the pool's current channel to one address."""

    def __init__(self, use: Callable[[], _Entry]) -> None:
        self._use = use

    def _bind(self, kind: str, *method: Any, **codecs: Any) -> Callable[..., Any]:
        def invoke(*request: Any, **options: Any) -> Any:
            entry = self._use()
            call = getattr(entry.channel, kind)(*method, **codecs)(*request, **options)
            entry.calls.add(call)
            return call

        return invoke

    unary_unary = functools.partialmethod(_bind, "unary_unary")
    unary_stream = functools.partialmethod(_bind, "unary_stream")
    stream_unary = functools.partialmethod(_bind, "stream_unary")
    stream_stream = functools.partialmethod(_bind, "stream_stream")

    def get_state(self, try_to_connect: bool = False) -> grpc.ChannelConnectivity:
        return self._use().channel.get_state(try_to_connect)
