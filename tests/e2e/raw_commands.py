"""Calls on the data plane as a client in another language makes them: once, with its own ids."""

from sandmesh.v1.processes_pb2 import OutputEvent, RunProcessRequest
from sandmesh.v1.sessions_pb2 import CreateSessionRequest, Session

COUNT = ["sh", "-c", "echo x >> ~/runs; wc -l < ~/runs"]


def open_session(client, box, **target):
    request = CreateSessionRequest(sandbox_id=box.id, **target or {"sandbox": True})
    return client._connection.call(request, Session)


def events(client, session, request):
    request.session_id = session.id
    channel = client._connection.data_plane(session.url)._channel
    return channel.stream(request, OutputEvent, session.token, 120, (120, 120))


def run(client, session, argv=COUNT, **fields):
    started, *rest = events(client, session, RunProcessRequest(process={"argv": argv}, **fields))
    return started.started.id, b"".join(event.chunk.data for event in rest)
