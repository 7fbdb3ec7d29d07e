"""The pod key and the API keys, as Secrets that the kubelet hands to real pods."""

import json
import secrets

import pytest

from pdserve_operator.api.names import MODEL_ROLES, POD_KEYS_SECRET
from pdserve_operator.objects import name_of
from tests.cluster.cluster import direct_session, wait_for
from tests.cluster.workspace import NO_PODS, tiny_manifest


def set_keys(space, **entries):
    secret = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "keys"}}
    verb = "replace" if space.get("secrets", "keys") else "create"
    space.kubectl(verb, "--filename=-", stdin=secret | {"stringData": entries})


def wait_admitted(space, *keys):
    """Waits until every router admits exactly these keys."""

    def admitted(router):
        # An edit to its pod makes the kubelet refresh the files at once, and not within a minute.
        space.kubectl("annotate", "pod", name_of(router), "--overwrite", f"n={secrets.token_hex()}")
        url, get = f"http://{router['status']['podIP']}:8000/v1/models", direct_session().get
        tried = {key: {"Authorization": f"Bearer {key}"} for key in ("old", "new", "team")}
        return {key for key, header in tried.items() if get(url, headers=header, timeout=60).ok}

    wait_for(f"the keys {keys}", lambda: all(admitted(r) == {*keys} for r in space.pods("router")))


@pytest.mark.slow
def test_only_its_own_deployment_reaches_a_pod_and_routers_follow_the_secret(space):
    neighbour = space.sibling("neighbour")
    neighbour.apply(tiny_manifest(neighbour.name, **NO_PODS))
    space.apply(tiny_manifest(router={"apiKeySecret": {"name": "keys"}}))
    assert "missing or empty" in space.wait_failure("InvalidApiKey")
    set_keys(space, token="# team a\nold # search\n")
    space.kubectl("delete", "pod", name_of(space.pods("router")[0]), "--wait=false")
    space.wait_serving()
    space.http.headers["Authorization"] = "Bearer old"
    space.complete_from_a_pull()

    key = space.pod_key()["Authorization"].removeprefix("Bearer ")
    shown = space.kubectl("get", "pd,replicasets,pods,events", "--output=json").stdout
    assert key not in shown
    for pod in (one for role in MODEL_ROLES for one in space.pods(role)):
        url = f"http://{pod['status']['podIP']}:8000/v1/completions"
        callers = [{}, space.http.headers, neighbour.pod_key(), space.pod_key()]
        answers = [
            direct_session().post(url, json={"prompt": "a"}, headers=header, timeout=60)
            for header in callers
        ]
        assert [answer.status_code for answer in answers] == [401, 401, 401, 200]

    routers = [name_of(router) for router in space.pods("router")]
    set_keys(space, token="new")
    wait_admitted(space, "new")
    set_keys(space, other="new")
    wait_admitted(space)
    set_keys(space, token="old\nnew")
    wait_admitted(space, "old", "new")
    space.kubectl("delete", "secret/keys")
    wait_admitted(space)
    (router,) = space.pods("router")
    assert [name_of(router)] == routers
    assert router["status"]["containerStatuses"][0]["restartCount"] == 0


def test_the_pod_keys_come_back_unchanged_and_go_with_their_last_deployment(space):
    both = space, space.sibling("neighbour")
    for one in both:
        one.apply(tiny_manifest(one.name, **NO_PODS))
        one.wait_reason("ScaledToZero")
    keys = space.get("secrets", POD_KEYS_SECRET)["data"]
    assert len(set(keys.values())) == 2

    def restored():
        for one in both:  # an edit brings a pass sooner than the next full list
            one.kubectl("annotate", "pd", one.name, "--overwrite", f"n={secrets.token_hex()}")
        found = space.get("secrets", POD_KEYS_SECRET)
        return found and len(found["metadata"]["ownerReferences"]) == 2 and found

    space.kubectl("delete", "secret", POD_KEYS_SECRET)
    assert wait_for("the Secret", restored)["data"] == keys

    space.kubectl("delete", "pd", "neighbour")
    owners = ("get", "secret", POD_KEYS_SECRET, "--output=jsonpath={.metadata.ownerReferences}")
    wait_for("one owner to go", lambda: len(json.loads(space.kubectl(*owners).stdout)) == 1)
    space.kubectl("delete", "pd", "chat")
    wait_for("the Secret to go", lambda: not space.get("secrets", POD_KEYS_SECRET))


def test_a_users_secret_of_that_name_is_left_alone(space):
    space.kubectl("create", "secret", "generic", POD_KEYS_SECRET, "--from-literal=chat=mine")
    before = space.get("secrets", POD_KEYS_SECRET)
    space.apply(tiny_manifest(**NO_PODS))
    assert POD_KEYS_SECRET in space.wait_failure("NameConflict")
    assert space.get("secrets", POD_KEYS_SECRET) == before
