"""A stand-in for vLLM, which starts in a moment. tests/engines runs on it and on the real one.

It has vLLM's routes, metrics and hand-off, and its faults too: nothing ties blocks to a prompt, to
weights or to a lease, pulled KV enters the prefix cache, and malformed params end the process.

A token is a byte. The model copies a passage that it has seen, and otherwise makes up letters from
its weights and its KV. A file in the folder $STAND_IN_SWITCHES turns on the switch of its name:

    freeze        the engine core does nothing, while /health stays 200
    spin          a child process uses a tenth of a core, if this is on at the start
    hold-start    the API does not open
    hold-stream   each answer pauses after its third token
    abort         each answer ends as it does when vLLM stops
    crash         the next request ends the process, with an error that quotes it
    no-channel    the side channel refuses each read
    recompute     decode ignores the params, as with the policy `recompute`
    garble        pulled KV is not what prefill holds
    dull          the model gives one answer to every prompt
    midnight      the chat template gives a longer prompt
    hold-text     a parser holds each chat's text back
    reason        a parser takes each chat's text for reasoning
"""

import asyncio
import os
from pathlib import Path


def is_on(switch):
    return Path(os.environ.get("STAND_IN_SWITCHES", "/nonexistent"), switch).exists()


async def hold(switch):
    while is_on(switch):  # noqa: ASYNC110
        await asyncio.sleep(0.02)
