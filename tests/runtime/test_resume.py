"""A stream that is cut continues on another pod, with the output that the first would have had."""

import shutil
from contextlib import ExitStack
from itertools import islice
from types import SimpleNamespace

import pytest
from tokenizers import Tokenizer

from tests.runtime.conftest import MTP
from tests.support.checkpoints import CHAT_TEMPLATE, write_checkpoint
from tests.support.link import Cut, PodLink
from tests.support.pods import IMPATIENT, ModelPod, Router, events

CHAT = {"path": "/v1/chat/completions", "messages": [{"role": "user", "content": "hello"}]}
TEXT = {"prompt": "a prompt that fills a few blocks of the cache"}
SHARED = {
    "stream": True,
    "max_tokens": 40,
    "ignore_eos": True,
    "return_token_ids": True,
    "stream_options": {"include_usage": True},
}
SETTINGS = {"speculative": MTP | {"tokens": 2}, "args": ["--lease-seconds=9999"]}


@pytest.fixture(scope="module")
def pods(tiny_model):
    faults = []
    with ExitStack() as stack:
        keep = stack.enter_context
        prefill = keep(ModelPod(tiny_model, "prefill", **SETTINGS))
        decodes = [keep(ModelPod(tiny_model, **SETTINGS)) for _ in range(2)]
        links = [keep(PodLink(pod, faults)) for pod in decodes]
        router = keep(Router(prefill, *links)).wait_ready()
        yield SimpleNamespace(
            prefill=prefill, decodes=decodes, links=links, router=router, faults=faults
        )
        for pod in (prefill, *decodes):
            pod.wait_idle()
            assert pod.status().counters.pulls_failed == 0


def leaves(value, path=()):
    if isinstance(value, dict):
        return [leaf for key, item in value.items() for leaf in leaves(item, (*path, key))]
    if isinstance(value, list):
        return [leaf for item in value for leaf in leaves(item, path)]
    return [] if value is None else [(path, value)]


def merged(chunks):
    """Gathers a stream's content, so that chunk sizes and the order of choices do not matter."""
    said = {}
    for chunk in chunks:
        for choice in chunk["choices"]:
            for path, value in leaves(choice | {"index": None}):
                said.setdefault((choice["index"], *path), []).append(value)
    for key, values in said.items():
        if key[-1] in ("text", "content"):
            said[key] = "".join(values)
    heads = {(chunk["id"], chunk["created"], chunk["model"], chunk["object"]) for chunk in chunks}
    return said | {
        "heads": heads,
        "usage": [chunk["usage"] for chunk in chunks if "usage" in chunk],
    }


def assert_same(got, expected):
    got, expected = merged(got), merged(expected)
    assert got.keys() == expected.keys()
    for key, value in expected.items():
        # KV computed in one chunk differs in its last bits from KV computed step by step.
        close = isinstance(value, list) and isinstance(next(iter(value), None), float)
        assert got[key] == (pytest.approx(value, abs=1e-4) if close else value), key


def cut_and_compare(pods, body, after, router=None):
    """Cuts a stream after some events, checks the rest, and returns all the first pod's chunks."""
    router = router or pods.router
    before = router.status().counters.resumes
    pods.faults.append(cut := Cut(after, now=False))
    stream = events(router.post(**SHARED | body))
    whole = cut.whole_stream()
    got = list(islice(stream, min(after, len(whole) - 2)))  # the last two wait for [DONE]
    cut.now = True
    assert_same([*got, *stream], whole)
    assert router.status().counters.resumes == before + 1
    return whole


@pytest.mark.parametrize(
    "body",
    [
        TEXT | {"temperature": 0, "logprobs": 2},
        CHAT | {"temperature": 0, "logprobs": True, "top_logprobs": 2},
        TEXT | {"temperature": 2, "seed": 5, "return_token_ids": False},
        CHAT | {"temperature": 2, "top_p": 0.9},
        TEXT | {"temperature": 0, "presence_penalty": 1, "frequency_penalty": 2},
        TEXT | {"temperature": 0, "repetition_penalty": 3},
        TEXT | {"ignore_eos": False, "logit_bias": {"257": 100}, "min_tokens": 36},
        CHAT | {"n": 3},
        {"prompt": ["same", "same", "other"], "n": 2},
    ],
)
def test_the_rest_of_a_stream_is_the_same(pods, body):
    cut_and_compare(pods, body, after=7)


def test_choices_that_had_finished_stay_finished(pods):
    body = {"prompt": ["first", "second"], "n": 2, "max_tokens": 3, "seed": 1}
    for after in range(1, len(cut_and_compare(pods, body, 1))):
        cut_and_compare(pods, body, after)


@pytest.mark.parametrize(
    ("letters", "body", "finish"),
    [
        ("Ã©", {"max_tokens": 14, "logprobs": 1}, "length"),  # the two bytes of é
        ("ab", {"stop": "aba", "min_tokens": 8, "max_tokens": 100}, "stop"),
    ],
)
def test_a_cut_may_fall_anywhere_in_held_text(pods, tiny_model, letters, body, finish):
    tokenizer = Tokenizer.from_file(str(tiny_model / "tokenizer.json"))
    bias = {tokenizer.token_to_id(letter): 100 for letter in letters}
    body = TEXT | body | {"logit_bias": bias, "temperature": 6, "seed": 3}
    whole = cut_and_compare(pods, body, 1)
    choices = [chunk["choices"][0] for chunk in whole[:-1]]
    assert "" in [choice["text"] for choice in choices[:-1]], "nothing was held back"
    assert choices[-1]["finish_reason"] == finish
    for after in range(2, len(whole) + 1):  # the last ones: before the usage, and before [DONE]
        cut_and_compare(pods, body, after)


def test_the_only_pod_takes_its_own_stream_back(pods, keep):
    """The pod's prefix cache then covers more of the sequence than the new lease does."""
    router = keep(Router(pods.prefill, pods.links[0])).wait_ready()
    cut_and_compare(pods, TEXT | {"max_tokens": 100}, after=30, router=router)
    pods.prefill.wait_idle()


def test_a_stream_survives_two_cuts(pods):
    first, second = Cut(4, now=False), Cut(4, now=False)
    pods.faults += [first, second]
    stream = events(pods.router.post(**SHARED | CHAT))
    whole, got = first.whole_stream(), []
    for cut in (first, second):
        got += islice(stream, 4)
        cut.now = True
    assert_same([*got, *stream], whole)


def test_a_clients_own_resume_field_and_the_notes_go_no_further(pods):
    body = SHARED | TEXT | {"pdserve_resume": "anything"}
    assert pods.decodes[0].post(**body).json()["error"]["param"] == "pdserve_resume"
    for response in (pods.router.post(**body), pods.decodes[0].post(**SHARED | TEXT)):
        assert all(line.startswith(b"data: ") for line in response.iter_lines() if line)
        assert "X-Pdserve-Origin" not in response.headers


def test_with_no_fit_pod_a_stream_ends_in_an_error(tiny_model, tmp_path, keep):
    model = shutil.copytree(tiny_model, tmp_path / "timed")
    (model / "chat_template.jinja").write_text("{{ strftime_now('%H') }}" + CHAT_TEMPLATE)
    others = [
        keep(ModelPod(model, served_name="two", env={"TZ": "FAR-12"})),  # its prompts differ
        keep(ModelPod(tiny_model, served_name="two")),
        keep(ModelPod(write_checkpoint(tmp_path / "weights", seed=1), served_name="two")),
    ]
    first, cut = keep(ModelPod(model, env={"TZ": "UTC0"})), Cut(3, now=False)
    link = keep(PodLink(first, [cut]))
    router = keep(Router(link, *others, env=IMPATIENT)).wait_pods(link, *others)
    stream = events(router.post(**SHARED | CHAT, model="tiny"))
    list(islice(stream, 3))
    first.process.kill()
    (last,) = stream
    assert "model pod failed" in last["error"]["message"]
    assert router.log.count("this pod makes other tokens of the prompt") == 1
    for pod in others:
        assert pod.status().counters.generated_tokens == 0
    assert router.status().counters.failures == 1
