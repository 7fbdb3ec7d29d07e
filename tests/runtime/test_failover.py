"""What the router does when a pod refuses a request, loses it, or falls silent."""

import signal
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from tests.support.engine_faults import EngineFaults, wait_stopped
from tests.support.link import Cut, Divert, PodLink
from tests.support.pods import ModelPod, Router, events

PROMPT = "a prompt that fills a few blocks of the cache"
LONG = {"prompt": PROMPT, "max_tokens": 100, "temperature": 0, "ignore_eos": True}


@pytest.fixture(scope="module")
def pods(tiny_model, tmp_path_factory):
    faults = EngineFaults(tmp_path_factory.mktemp("faults"))
    # With leases that never expire, a block that comes back was freed on purpose. Tests stop the
    # engines, which the watchdog must not replace.
    settings = {"args": ["--lease-seconds=9999", "--frozen-seconds=600"], "env": faults.env}
    with ExitStack() as stack:
        prefill, *decodes = (
            stack.enter_context(ModelPod(tiny_model, role, **settings))
            for role in ("prefill", "decode", "decode")
        )
        for pod in (prefill, *decodes):
            pod.wait_ready()
        yield SimpleNamespace(
            faults=faults,
            settings=settings,
            prefill=prefill,
            decodes=decodes,
            expected=decodes[0].complete(PROMPT),
            long_text=decodes[0].post(**LONG).json()["choices"][0]["text"],
        )


@pytest.fixture
def linked(pods, keep):
    """Starts a router whose requests to each role meet these faults in turn."""

    def start(prefill=(), decode=()):
        # The router knows a pod by its address, so two links to one prefill pod count as two.
        plans = [([pods.prefill] * 2, list(prefill)), (pods.decodes, list(decode))]
        links = [keep(PodLink(pod, faults)) for role, faults in plans for pod in role]
        return keep(Router(*links)).wait_ready()

    failed = total(pods.decodes, "pulls_failed")
    yield start
    for pod in (pods.prefill, *pods.decodes):
        pod.wait_idle()
    assert total(pods.decodes, "pulls_failed") == failed


def total(pods, counter):
    return sum(getattr(pod.status().counters, counter) for pod in pods)


def text(chunks):
    return "".join(chunk["choices"][0]["text"] for chunk in chunks)


@pytest.mark.parametrize(
    ("cuts", "pulls", "counts"),
    [(1, 1, {"prefill_retries": 1}), (2, 0, {"prefill_retries": 1, "recomputes": 1})],
)
def test_a_lost_prefill_is_retried_then_left_to_decode(pods, linked, cuts, pulls, counts):
    router = linked(prefill=[Cut() for _ in range(cuts)])
    before = total(pods.decodes, "pulls_done")
    assert router.complete(PROMPT) == pods.expected
    assert (router.counts(), total(pods.decodes, "pulls_done") - before) == (counts, pulls)


@pytest.mark.parametrize("stream", [False, True])
def test_a_lost_decode_starts_afresh(pods, linked, stream):
    router = linked(decode=[Cut()])
    response = router.post(prompt=PROMPT, temperature=0, max_tokens=24, stream=stream)
    assert text(events(response) if stream else [response.json()]) == pods.expected["text"]
    assert router.counts() == {"decode_retries": 1}


def test_a_pod_refuses_what_is_meant_for_another_and_the_lease_serves_the_next(pods, linked):
    stranger = pods.prefill
    router = linked(decode=[Divert(stranger.port)])
    before = total([pods.prefill], "leases_granted"), total(pods.decodes, "pulls_done")
    assert router.complete(PROMPT) == pods.expected
    after = total([pods.prefill], "leases_granted"), total(pods.decodes, "pulls_done")
    assert after == (before[0] + 1, before[1] + 1)
    assert router.counts() == {"decode_retries": 1}
    assert "another pod has this address now" in router.log
    assert stranger.status().counters.generated_tokens == 0


def test_a_bad_request_is_not_retried_and_a_deadly_one_not_for_ever(linked):
    cuts = [Cut() for _ in range(4)]
    router = linked(decode=cuts)
    assert router.post(prompt=PROMPT, temperature=-1).status_code == 400
    assert router.counts() == {}

    assert router.post(prompt=PROMPT).status_code == 502
    assert router.counts() == {"decode_retries": 2, "failures": 1}
    assert [bool(cut.answer) for cut in cuts] == [True, True, True, False]


def begin_stream(pods, router, decodes):
    """Returns a stream, its first chunk, and its pod, whose engine has stopped in mid-answer."""
    pods.faults.arm("stop")
    stream = events(router.post(**LONG, stream=True))
    return stream, next(stream), wait_stopped(*decodes)


def test_a_stream_leaves_a_pod_that_falls_silent(pods, keep):
    router = keep(Router(pods.prefill, *pods.decodes)).wait_ready()
    stream, first, pod = begin_stream(pods, router, pods.decodes)
    pod.process.send_signal(signal.SIGSTOP)
    try:
        assert text([first, *stream]) == pods.long_text
    finally:
        pod.process.send_signal(signal.SIGCONT)
        pod.child("engine").resume()
    assert router.counts() == {"resumes": 1}
    router.wait_ready()
    pod.wait_idle()


def test_a_stream_waits_for_the_only_engine_to_restart(pods, keep):
    router = keep(Router(pods.prefill, pods.decodes[0])).wait_ready()
    stream, first, pod = begin_stream(pods, router, pods.decodes[:1])
    pod.child("engine").kill()
    assert text([first, *stream]) == pods.long_text
    assert router.counts() == {"resumes": 1}


def test_a_draining_pod_finishes_its_stream_while_another_takes_new_ones(pods, tiny_model, keep):
    leaving, staying = keep(ModelPod(tiny_model, **pods.settings)).wait_ready(), pods.decodes[0]
    decodes = [leaving, staying]
    router = keep(Router(pods.prefill, *decodes)).wait_ready()
    # The second stream goes to whichever pod the first did not.
    streams = [begin_stream(pods, router, decodes)]
    decodes.remove(streams[0][2])
    streams.append(begin_stream(pods, router, decodes))
    staying.child("engine").resume()
    leaving.process.terminate()
    router.wait_pods(pods.prefill, staying)
    assert router.complete(PROMPT) == pods.expected
    leaving.child("engine").resume()
    for stream, first, _ in streams:
        assert text([first, *stream]) == pods.long_text
    assert router.counts() == {}
