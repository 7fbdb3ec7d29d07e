import base64
import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pdserve_runtime.router.dispatch.streams import Transcript
from pdserve_runtime.router.legs import LostError
from pdserve_runtime.web.resume import Sent, note

ORIGIN = base64.b64encode(b"origin").decode()
STEPS = [(0, [1], False), (1, [2, 3], False), (0, [4], True), (1, [5], False)]
BODY = [(note(i, t, finished=end), b'data: {"a": ":end"}\n\n') for i, t, end in STEPS]
END = [(b":end", data) for data in (b"data: {}\n\n", b"data: {}\n\n", b"data: [DONE]\n\n")]
ERROR = [(b":error", b'data: {"error": {"message": "gone"}}\n\n'), (b":error", END[-1][1])]


def wire(events):
    return b"".join(comment + b"\n" + data for comment, data in events)


def feed(data, splits):
    transcript = Transcript()
    transcript.begin_leg(ORIGIN)
    edges = sorted({0, len(data), *(split for split in splits if split < len(data))})
    passed = b"".join(transcript.take(data[a:b]) for a, b in itertools.pairwise(edges))
    return transcript, passed


@given(st.lists(st.integers(0, 200)))
def test_the_notes_kept_are_those_of_the_events_passed_on_wherever_a_stream_is_cut(splits):
    whole = wire(BODY + END)
    for cut in range(len(whole)):
        transcript, passed = feed(whole[:cut], splits)
        count = sum(len(wire(BODY[: n + 1])) <= cut for n in range(len(BODY)))
        assert passed == b"".join(data for _, data in BODY[:count])
        expected = {}
        for index, tokens, finished in STEPS[:count]:
            expected[index] = Sent(expected.get(index, Sent()).tokens + tokens, finished)
        assert (transcript.resume().sent, transcript.complete) == (expected, False)
    transcript, passed = feed(whole, splits)
    assert transcript.complete and passed == b"".join(data for _, data in BODY + END)


@given(st.lists(st.integers(0, 200)))
def test_a_pods_error_is_kept_from_the_client(splits):
    transcript, passed = feed(wire(BODY + ERROR), splits)
    assert passed == b"".join(data for _, data in BODY)
    assert (transcript.complete, str(transcript.why_incomplete())) == (False, "gone")


def test_a_stream_with_no_notes_is_refused():
    with pytest.raises(LostError, match="no notes"):
        feed(b"data: {}\n\n", [])
