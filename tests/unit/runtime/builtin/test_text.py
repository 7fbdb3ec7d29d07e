import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from pdserve_runtime.builtin.server.text import TextStream
from pdserve_runtime.builtin.server.tokenizer import ModelTokenizer

texts = st.text("ab é語🙂", max_size=30)


@pytest.fixture(scope="module")
def tokenizer(tiny_model):
    return ModelTokenizer(tiny_model, 258)


def stream(tokenizer, tokens, stops=(), before=()):
    text = TextStream(tokenizer, list(before), list(stops), skip_special=True)
    pieces = []
    for token in tokens:
        pieces.append(text.add(token))
        if text.stopped:
            break
    return [*pieces, text.finish()]


@given(before=texts, text=texts, stop=st.text("ab語", min_size=1, max_size=3))
def test_a_stream_is_the_text_up_to_its_stop(tokenizer, before, text, stop):
    prompt, tokens = (tokenizer.encode(t, add_special_tokens=False) for t in (before, text))
    assert "".join(stream(tokenizer.inner, tokens, [stop], prompt)) == text.split(stop)[0]


@given(tokens=st.lists(st.integers(0, 257), max_size=60))
def test_any_tokens_stream_as_they_decode(tokenizer, tokens):
    assert "".join(stream(tokenizer.inner, tokens)) == tokenizer.inner.decode(tokens)


@pytest.mark.parametrize("count", range(20))
def test_a_character_survives_a_long_run_of_replacement_characters(tokenizer, count):
    text = "\ufffd" * count + "語🙂"
    tokens = tokenizer.encode(text, add_special_tokens=False)
    assert "".join(stream(tokenizer.inner, tokens)) == text


def test_tokens_that_all_end_inside_a_character_stream_whole():
    text = "語" * 50
    ((spelled, _),) = pre_tokenizers.ByteLevel(add_prefix_space=False).pre_tokenize_str(text)
    vocabulary = {spelled[:1]: 0, spelled[1:4]: 1, spelled[-2:]: 2}
    straddling = Tokenizer(models.WordLevel(vocabulary))
    straddling.decoder = decoders.ByteLevel()
    pieces = stream(straddling, [0, *[1] * 49, 2])
    assert "".join(pieces) == text and any(pieces[:20])


def test_a_leading_space_survives_where_the_decoder_strips_one():
    words = Tokenizer(models.WordLevel({"▁one": 0, "▁two": 1}))
    words.pre_tokenizer, words.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    assert "".join(stream(words, [1, 0], before=[0])) == " two one"
    assert "".join(stream(words, [1, 0])) == "two one"


def test_token_bytes_spell_the_text(tokenizer):
    tokens = tokenizer.encode("a 語\n<|im_end|>", add_special_tokens=False)
    assert b"".join(map(tokenizer.token_bytes, tokens)).decode() == "a 語\n<|im_end|>"


def test_only_the_first_space_is_stripped_when_it_is_a_token_of_its_own():
    words = Tokenizer(models.WordLevel({"▁": 0, "▁the": 1}))
    steps = [decoders.Replace("▁", " "), decoders.Fuse(), decoders.Strip(" ", left=1)]
    words.decoder = decoders.Sequence(steps)
    assert "".join(stream(words, [0, 1])) == words.decode([0, 1]) == " the"


@given(before=texts, text=texts)
def test_byte_fallback_tokens_stream_whole_after_any_prompt(before, text):
    fallback = Tokenizer(models.WordLevel({f"<0x{byte:02X}>": byte for byte in range(256)}))
    fallback.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    assert "".join(stream(fallback, text.encode(), before=before.encode())) == text


@pytest.mark.parametrize(("protected", "sent"), [(2, "a"), (3, "abc-")])
def test_a_stop_counts_once_it_ends_past_min_tokens(tokenizer, protected, sent):
    text = TextStream(tokenizer.inner, [], ["bc"], skip_special=True)
    tokens = enumerate(tokenizer.encode("abc-bc", add_special_tokens=False))
    pieces = [text.add(t, may_stop=i >= protected) for i, t in tokens if not text.stopped]
    assert text.stopped and "".join(pieces) == sent
