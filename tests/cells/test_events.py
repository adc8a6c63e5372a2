"""Decoding a cell's log, which a hostile guest may have written."""

import base64

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sandmesh._executions import Gatherer
from sandmesh.v1.processes_pb2 import STREAM_RECORDS, Outcome, OutputEvent, Process
from sandmesh_guest import kernels
from sandmesh_worker.guest.cell_events import CellEvents

EXITED = OutputEvent(outcome=Outcome(kind="KIND_EXITED", exit_code=0))


def record(kind, *fields):
    return b"\t".join([kind, *map(base64.b64encode, fields)]) + b"\n"


def decode(pieces, offset=0, step=1 << 16):
    """The events of a log of `(stream, data)`, which is read `step` bytes at a time."""
    decoder, events, position = CellEvents(Process(), offset), [], 0
    for stream, data in pieces:
        for start in range(0, len(data), step):
            chunk = {"stream": stream, "offset": position + start, "data": data[start:][:step]}
            events += decoder.feed(OutputEvent(chunk=chunk))
        position += len(data)
    return [*events, *decoder.feed(EXITED)]


def gathered(events):
    gatherer = Gatherer(1 << 20, None, None, None)
    for event in events:
        gatherer.add(event)
    return gatherer.execution("", events[-1].end)


texts = st.tuples(st.sampled_from([1, 2]), st.text("aé😀", max_size=4).map(str.encode))
values = st.text("aé", max_size=4).map(
    lambda text: (STREAM_RECORDS, record(b"value", b"", b"text/plain", text.encode()))
)


@given(st.lists(texts | values, max_size=8), st.integers(1, 9), st.integers(1, 99), st.data())
def test_a_stream_that_resumes_after_any_event_gives_the_same_execution(pieces, one, two, data):
    pieces.append((STREAM_RECORDS, record(b"end", b"3", b"Error", b"value", b"trace")))
    whole = decode(pieces, step=one)
    before = whole[: data.draw(st.integers(0, len(whole) - 1))]
    after = decode(pieces, before[-1].offset if before else 0, step=two)
    assert gathered(before + after) == gathered(whole)
    assert gathered(whole).stdout.encode() == b"".join(text for n, text in pieces if n == 1)
    assert gathered(whole).error.traceback == "trace"


@pytest.mark.parametrize(
    ("line", "note"),
    [
        (b"\n", "damaged"),
        (b"display\t!!\n", "damaged"),
        (record(b"display", b"", b"text/plain"), "damaged"),
        (record(b"end", b"many"), "damaged"),
        (record(b"display", b"", *[b"a/b", b""] * 99), "damaged"),
        (record(b"display", b"", b"image/png", bytes(4 << 20)), "too large"),
        (record(b"display", b"", b"application/json", b"[" * 10**5), "not JSON"),
        (record(b"display", b"\x1b[2J", b"\x1b/x", b""), "\ufffd[2J"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_record_becomes_a_note_and_spoils_no_other(line, note):
    good = record(b"value", b"", b"text/plain", b"1")
    execution = gathered(decode([(STREAM_RECORDS, line + good)]))
    assert note in execution.results[0].note
    assert (len(execution.results[0]), execution.text, execution.truncated) == (0, "1", True)


@pytest.mark.parametrize(("size", "count"), [(0, 5000), (kernels.MAX_RESULT_BYTES, 20)])
def test_endless_results_are_bounded_in_number_and_size(size, count):
    line = record(b"display", b"", b"text/plain", b"x" * size)
    events = decode([(STREAM_RECORDS, line)] * count)
    assert len(events) < kernels.MAX_DISPLAYS + 10
    assert sum(event.ByteSize() for event in events) < 40 << 20
    assert max(event.ByteSize() for event in events) < 4 << 20
    assert "too many results" in events[-2].display.note


def test_the_client_parses_a_bounded_amount_of_json():
    line = record(b"display", b"", b"application/json", b'"%b"' % (b"x" * (5 << 19)))
    results = gathered(decode([(STREAM_RECORDS, line)] * 3)).results
    assert [(len(each), "too much JSON" in each.note) for each in results] == [
        (1, 0),
        (1, 0),
        (0, 1),
    ]


def test_output_that_passed_the_retention_limit_is_a_gap_only_if_it_was_unread():
    gap = OutputEvent(gap={"offset": 0, "size": 10})
    assert list(CellEvents(Process(), 10).feed(gap)) == []
    (event,) = CellEvents(Process(), 4).feed(gap)
    assert (event.gap.offset, event.gap.size, event.offset) == (4, 6, 10)
