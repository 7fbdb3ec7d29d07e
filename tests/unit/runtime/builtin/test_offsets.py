"""`text_offset` points into the text that the client gets, however that text is delivered."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pdserve_runtime.builtin.engine.messages import Output, Token
from pdserve_runtime.builtin.server.offsets import Offsets
from pdserve_runtime.builtin.server.requests import CompletionRequest
from pdserve_runtime.builtin.server.writer import ChoiceWriter
from tests.unit.runtime.builtin.test_requests import job_of, serve

END = 257


@pytest.fixture(scope="module")
def served(tiny_model):
    return serve(tiny_model)


def encode(served, text):
    return served.tokenizer.encode(text, add_special_tokens=False)


def write(served, tokens, *, step=1, sent=0, **fields):
    """Returns the deltas of an answer that the engine gives `step` tokens at a time."""
    job = job_of(served, CompletionRequest, logprobs=0, **fields)
    writer = ChoiceWriter(job, 0, served.tokenizer)
    for token in tokens[:sent]:
        writer.replay(token)
    deltas = []
    for start in range(sent, len(tokens), step):
        finish = "length" if start + step >= len(tokens) else None
        some = [Token(token, 0.0) for token in tokens[start : start + step]]
        deltas.append(replace(writer.write(Output(0, some, finish=finish)), time=0))
        if deltas[-1].finish:
            break
    return deltas


def joined(deltas):
    return "".join(d.text for d in deltas), [offset for d in deltas for offset in d.offsets]


@given(
    text=st.text("ab é語🦊\ufffd", min_size=1, max_size=20),
    stop=st.text("ab語", max_size=3),
    keep=st.booleans(),
    step=st.integers(1, 3),
)
def test_a_token_starts_in_the_character_that_has_its_first_byte(served, text, stop, keep, step):
    before, found, _ = text.partition(stop) if stop else (text, "", "")
    shown = before + found * keep
    starts = [index for index, char in enumerate(before + found) for _ in char.encode()]
    tokens, fields = encode(served, text), {"stop": stop, "include_stop_str_in_output": keep}
    deltas = write(served, tokens, step=step, **fields)
    assert joined(deltas) == (shown, [min(start, len(shown)) for start in starts])

    for cut in range(len(deltas)):
        sent = sum(len(delta.tokens) for delta in deltas[:cut])
        rest = write(served, tokens, sent=sent, **fields)
        assert joined(deltas[:cut] + rest) == joined(deltas)


@given(tokens=st.lists(st.integers(0, END), min_size=1, max_size=40))
def test_offsets_hold_among_broken_characters_and_skipped_tokens(served, tokens):
    text, offsets = joined(write(served, tokens, ignore_eos=True))
    assert offsets == sorted(offsets) and offsets[-1] <= len(text)
    for token, offset in zip(tokens, offsets, strict=True):
        if len(spelling := served.tokenizer.token_bytes(token)) == 1 and spelling.isascii():
            assert text[offset] == spelling.decode()


def test_special_tokens_take_room_only_where_they_are_shown(served):
    tokens = encode(served, "a<|im_start|>b<|im_end|>")
    assert joined(write(served, tokens)) == ("ab", [0, 1, 1, 2])
    shown = joined(write(served, tokens, skip_special_tokens=False))
    assert shown == ("a<|im_start|>b", [0, 1, 13, 14])


def test_tokens_may_straddle_characters():
    offsets, spelled = Offsets(), "a語語b".encode()
    pieces = [spelled[:2], spelled[2:5], spelled[5:6], spelled[6:], b"c"]
    assert [offsets.add(piece, None) for piece in pieces] == [0, 1, 2, 2, 4]


def test_a_space_that_the_decoder_stripped_is_not_counted():
    offsets = Offsets()
    assert [offsets.add(b" one", 3), offsets.add(b" two", 7)] == [0, 3]
