"""Reads a pod's stream, and passes only whole events on to the client."""

from pdserve_runtime.router.legs import LostError, pod_error
from pdserve_runtime.web.at_once import reschedule_error
from pdserve_runtime.web.errors import HttpError
from pdserve_runtime.web.resume import END_NOTE, ERROR_NOTE, OPAQUE_NOTE, Resume
from pdserve_runtime.web.sse import END_OF_STREAM, ERROR_EVENT

_CLOSING_NOTES = (END_NOTE, ERROR_NOTE)
_LINES = 3  # each event has a note, a data line and an empty line
# A stream of the Responses API has no [DONE].
_LAST_EVENTS = (
    END_OF_STREAM.strip(),
    *(b"event: response." + end for end in (b"completed", b"incomplete", b"failed")),
)


class Transcript:
    """Reads a stream with notes, and keeps the notes so that another pod can carry it on."""

    def __init__(self) -> None:
        self.complete = False
        self._origin = ""
        self._notes = bytearray()
        self._held = b""

    @property
    def tokens(self) -> int:
        """How many tokens the notes name. In a note, a space precedes each token and each sign."""
        count = self._notes.count
        return count(b" ") - count(b".") - count(b"+") - 2 * count(b"-") + count(OPAQUE_NOTE)

    @property
    def is_resumable(self) -> bool:
        return bool(self._origin) and OPAQUE_NOTE not in self._notes

    def begin_leg(self, origin: str) -> None:
        self._origin, self._held = origin, b""

    def take(self, data: bytes) -> bytes:
        """Returns the whole events to pass on. The closing events pass only all together."""
        events, _, self._held = (self._held + data).rpartition(b"\n\n")
        if not events:
            return b""
        lines = events.split(b"\n")
        if len(lines) % _LINES != _LINES - 1 or not events.startswith(b":"):
            raise LostError(HttpError(502, "a model pod streamed events with no notes"))
        notes = lines[::_LINES]
        if notes[-1] in _CLOSING_NOTES:
            if notes[-1] == END_NOTE and lines[-1] == END_OF_STREAM.strip():
                self.complete = True
            else:
                first = notes.index(notes[-1])
                self._held = b"\n".join([*lines[first * _LINES :], b"", self._held])
                del notes[first:], lines[max(0, first * _LINES - 1) :]
        self._notes += b"".join(notes)
        del lines[::_LINES]
        return b"\n".join(lines) + b"\n\n" if lines else b""

    def why_incomplete(self) -> HttpError:
        if self._held.startswith(ERROR_NOTE + b"\n"):
            return pod_error(502, self._held.split(b"\n")[1].removeprefix(b"data: "))
        return HttpError(502, "a model pod ended its stream early")

    def resume(self) -> Resume:
        return Resume.from_notes(self._origin, bytes(self._notes))


class PlainEvents:
    def __init__(self) -> None:
        self.complete = False
        self._held = b""
        self._error: HttpError | None = None
        self.tokens = 0  # an estimate: one for each event

    def take(self, data: bytes) -> bytes:
        """Returns whole events only, up to an error. A pod may send [DONE] after an error too."""
        *events, self._held = (self._held + data).split(b"\n\n")
        passed = []
        for event in events:
            if self._error or self.complete:
                break
            if event.startswith(ERROR_EVENT):
                self._error = pod_error(500, event.removeprefix(b"data: "))
            elif error := reschedule_error(event):
                self._error = error
            else:
                self.complete = event.lstrip().startswith(_LAST_EVENTS)
                passed.append(event + b"\n\n")
        self.tokens += len(passed)
        return b"".join(passed)

    def why_incomplete(self) -> HttpError:
        return self._error or HttpError(502, "a model pod ended its stream early")


Events = Transcript | PlainEvents
