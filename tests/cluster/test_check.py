"""`pdserve check` on one deployment of the builtin engine, as it goes from well to broken."""

import re
import secrets
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest

from pdserve_operator.objects import name_of
from tests.cluster.cluster import DEADLINE_SECONDS, wait_for
from tests.cluster.test_keys import set_keys
from tests.cluster.workspace import tiny_manifest, with_env


class Check:
    """One run of the command. `verdicts` has the verdicts of each subject."""

    def __init__(self, space, *flags, program="pdserve", env=None):
        command = [Path(sys.executable).with_name(program), "check", space.name, *flags]
        result = subprocess.run(
            [*command, "-n", space.namespace],
            env=env,
            capture_output=True,
            text=True,
            timeout=2 * DEADLINE_SECONDS,
        )
        print(result.stdout, result.stderr)
        assert not result.stderr
        self.code, self.text, self.verdicts = result.returncode, result.stdout, {}
        for verdict, subject in re.findall(r"^(proved|NOT PROVED|FAILED) +(\w+)", self.text, re.M):
            self.verdicts.setdefault(subject, set()).add(verdict)

    def subjects(self, verdict):
        return {subject for subject, found in self.verdicts.items() if verdict in found}


@contextmanager
def other_traffic(space):
    stop = threading.Event()

    def client():
        while not stop.wait(0.1):
            space.complete(secrets.token_hex(40))

    with ThreadPoolExecutor() as pool:
        asking = pool.submit(client)
        try:
            yield
        finally:
            stop.set()
    asking.result()


def check_with_few_rights(space, folder):
    account = f"--serviceaccount={space.namespace}:default"
    env = space.acting_as("default", folder)

    def grant(role, verbs, resources):
        space.kubectl("create", "role", role, f"--verb={verbs}", f"--resource={resources}")
        space.kubectl("create", "rolebinding", role, f"--role={role}", account)

    try:
        grant("lister", "list", "pods,pddeployments")
        blind = Check(space, env=env)
        assert blind.code == 1 and "get and create on pods/portforward" in blind.text
        assert 'cannot list resource "endpointslices"' in blind.text

        grant("forwarder", "get,create", "pods/portforward")
        keyless = Check(space, env=env)
        assert (keyless.code, keyless.subjects("FAILED")) == (1, {"answers"})
        assert re.search('set PDSERVE_API_KEY.*cannot get resource "secrets"', keyless.text)
        assert "answered 401" in Check(space, env=env | {"PDSERVE_API_KEY": "wrong"}).text

        keyed = Check(space, env=env | {"PDSERVE_API_KEY": "secret-1"})
        assert keyed.code == 0 and keyed.verdicts["transfer"] == {"proved"}
        assert keyed.subjects("NOT PROVED") == {"service", "canary", "recall"}
    finally:
        space.kubectl("delete", "rolebinding", "lister", "forwarder", "--ignore-not-found")


@pytest.mark.slow
def test_the_check_tells_a_transfer_from_a_recompute(space, models, tmp_path):
    switch = models / f"fault-{secrets.token_hex(4)}"
    faulty = with_env(
        PYTHONPATH="/models/holds", PDSERVE_TEST_TRANSFER_FAULT=f"/models/{switch.name}"
    )
    set_keys(space, token="# the platform team\nsecret-1 # checks\n")
    space.http.headers["Authorization"] = "Bearer secret-1"
    space.apply(tiny_manifest(decode=faulty, router={"apiKeySecret": {"name": "keys"}}))
    space.wait_serving()
    pods = space.uids()

    with other_traffic(space):
        well = Check(space, program="kubectl-pd")
        switch.write_text("corrupt")
        switch.chmod(0o644)
        broken = Check(space)
        switch.unlink()
    assert well.code == 0 and "secret-1" not in well.text
    assert well.subjects("NOT PROVED") == {"recall"}, "random weights repeat no code"
    assert well.subjects("proved") == {
        *("resource", "gates", "service", "fingerprints", "canary"),
        *("answers", "stream", "transfer", "speed"),
    }
    assert (broken.code, broken.subjects("FAILED")) == (1, {"canary", "transfer"})
    assert f"to {name_of(space.pods('decode')[0])}: " in broken.text
    assert "were recomputed" in broken.text
    assert space.uids() == pods

    check_with_few_rights(space, tmp_path)

    space.edit(prefill={"replicas": 0})
    wait_for("the prefill pod to go", lambda: not space.children("pods", "prefill"))
    alone = Check(space, f"--wait={DEADLINE_SECONDS}")
    assert alone.code == 0
    assert alone.subjects("NOT PROVED") == {"fingerprints", "canary", "recall", "transfer"}
