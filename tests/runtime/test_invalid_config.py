"""A pod whose config this image cannot follow ends at once, and names the cause."""

import json
import os
import subprocess
import sys

import pytest

from pdserve_runtime.contract import CONFIG_ENV, FETCH_COMMAND, SUPERVISOR_COMMAND
from pdserve_runtime.process.logs import FORMAT_ENV
from tests.support.pods import pod_config

FASTDEPLOY = {"engine": "fastdeploy", "transferBackend": "rdma"}
SETTINGS = {"modelFolder": "/absent", "logFolder": "/absent", "ranks": "two"}


@pytest.mark.parametrize(
    ("command", "fields", "cause"),
    [
        (SUPERVISOR_COMMAND, {"engine": None}, "PDSERVE_CONFIG.engine: Field required"),
        (SUPERVISOR_COMMAND, {"engine": "novel"}, "no engine 'novel', only builtin, fastdeploy"),
        (SUPERVISOR_COMMAND, {"transferBackend": "rdma"}, "backend 'rdma', only zmq, nixl"),
        (SUPERVISOR_COMMAND, {"engine": "fastdeploy"}, "backend 'zmq', only rdma"),
        (
            SUPERVISOR_COMMAND,
            FASTDEPLOY | {"engineSettings": SETTINGS},
            "PDSERVE_CONFIG.engineSettings.ranks: Input should be a valid integer",
        ),
        (FETCH_COMMAND, FASTDEPLOY, "PDSERVE_CONFIG.engineSettings.modelFolder: Field required"),
    ],
)
def test_an_invalid_config_is_fatal(command, fields, cause):
    config = pod_config("/absent").model_dump() | fields
    text = json.dumps({name: value for name, value in config.items() if value is not None})
    env = os.environ | {CONFIG_ENV: text, FORMAT_ENV: "json"}
    ended = subprocess.run(
        [sys.executable, *command[1:]], env=env, capture_output=True, timeout=120
    )
    message = json.loads(ended.stderr.splitlines()[-1])["message"]
    assert ended.returncode == 1 and message.startswith("InvalidConfig: ") and cause in message
