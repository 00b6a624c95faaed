"""Decides what a kept actor's call to a server is: on a link, recorded, or made anew each time."""

from functools import partial
from typing import Any

import ray

from raykeep.actor.process.links import Links
from raykeep.calls import scope
from raykeep.calls.methods import Kind
from raykeep.calls.server_stream import RequestId, server_stream
from raykeep.calls.stream import Address, CallRequest


class ServerCalls:
    def __init__(self, group: str, links: Links) -> None:
        self._group = group
        self._links = links

    def before_call(self, running: scope.CallScope, kind: Kind, *, pushes: bool) -> None:
        if pushes:
            running.effects = None  # all that it does outside is done again with it
        running.send_to_server = partial(self._send, running.effects, kind, pushes)

    def after_call(self, *, pushes: bool, succeeded: bool) -> None:
        if pushes:
            self._links.end_push(succeeded=succeeded)
        if not succeeded:
            self._links.require_alive()

    def _send(
        self, effects: Any, kind: Kind, pushes: bool, address: Address, request: CallRequest
    ) -> Any:
        assert request.served is not None
        name, theirs = f"{address.name}.{request.method}", request.served.kind
        with scope.suspended():
            if pushes:
                return self._links.send_in_a_push(address, request)
            if kind == theirs == Kind.SETUP:
                return self._links.send_for_good(address, request)
            send = partial(server_stream(address).send, request, group=self._group)
            if effects is not None and effects.records_replies:
                if request.served.is_generator:
                    tries = effects.add_try(name, tuple(server_stream(address).new_id()))
                    send = partial(send, ids=[RequestId(*each) for each in tries])
                inputs = [*request.arguments.inputs, *request.arguments.packed.outside]
                return effects.submit(name, inputs, send)
            if effects is not None and theirs in (Kind.SETUP, Kind.LATEST):
                # Each restart repeats this call, which would take the server back to old weights.
                return ray.put(effects.once(name, lambda: ray.get(send())))
            return send()
