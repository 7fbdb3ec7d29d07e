"""Server-sent events, the format in which answers are streamed."""

import msgspec

EVENT_STREAM = "text/event-stream"
EVENT_STREAM_HEADERS = {
    "Content-Type": EVENT_STREAM,
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",
}
ERROR_EVENT = b'data: {"error"'  # how an event that reports an error begins
END_OF_STREAM = b"data: [DONE]\n\n"


def event(data: object) -> bytes:
    return b"data: " + msgspec.json.encode(data) + b"\n\n"
