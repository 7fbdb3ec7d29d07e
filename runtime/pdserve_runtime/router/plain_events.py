"""A stream with no notes, as FastDeploy sends it."""

import re

from pdserve_runtime.router.legs import pod_error
from pdserve_runtime.server.errors import ApiError
from pdserve_runtime.server.service import END_OF_STREAM

_ERROR = b'data: {"error"'
_GIVEN_BACK = re.compile(rb'"finish_reason": ?"pd_reschedule"')  # quotes in text are escaped


def given_back(answer: bytes) -> ApiError | None:
    """FastDeploy reports a failed hand-off as a 200 with a cut text, for its router to retry."""
    if _GIVEN_BACK.search(answer):
        return ApiError(500, "FastDeploy gave the request back (pd_reschedule)")
    return None


class PlainEvents:
    def __init__(self) -> None:
        self.complete = False
        self._held = b""
        self._error: ApiError | None = None

    def take(self, data: bytes) -> bytes:
        """Whole events only, up to an error. FastDeploy sends [DONE] after one too."""
        *events, self._held = (self._held + data).split(b"\n\n")
        passed = []
        for event in events:
            if self._error or self.complete:
                break
            if event.startswith(_ERROR):
                self._error = pod_error(500, event.removeprefix(b"data: "))
            elif error := given_back(event):
                self._error = error
            else:
                self.complete = event.strip() == END_OF_STREAM.strip()
                passed.append(event + b"\n\n")
        return b"".join(passed)

    def why_incomplete(self) -> ApiError:
        return self._error or ApiError(502, "a model pod ended its stream early")
