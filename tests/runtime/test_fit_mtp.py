import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from pdserve_dev.errors import ToolError
from pdserve_dev.fit_mtp import Fitter
from tests.support.checkpoints import CHAT_TEMPLATE
from tests.support.children import start_engine

SCRIPT = Path(__file__).parents[2] / "hack" / "fit-mtp"
CHANCE = 1 / 258  # of a guess from the tiny model's vocabulary
# The script works until a deadline. On this clock and one core, it does the same work however
# busy the machine is.
STEADY_WORK = """
import os, time
time.monotonic = time.process_time
os.sched_getaffinity = lambda pid: {0}
"""


@pytest.fixture
def fit(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clock")
    (folder / "sitecustomize.py").write_text(STEADY_WORK)
    env = os.environ | {"PYTHONPATH": str(folder)}
    return lambda *args: subprocess.run(
        [sys.executable, SCRIPT, *args], env=env, capture_output=True, text=True, timeout=280
    )


def test_the_engine_drafts_with_a_fitted_head(fit, tiny_model, tmp_path, new_socket, keep):
    done = fit(tiny_model, "--out", tmp_path, "--minutes", "0.12")
    assert done.returncode == 0, done.stderr
    reported = re.search(r"acceptance on \d+ unseen prompts: ([\d.]+)%", done.stdout)
    assert float(reported[1]) / 100 > 10 * CHANCE

    speculative = {"method": "mtp", "model": str(tmp_path)}
    engine = start_engine(keep, tiny_model, new_socket(), speculative=speculative).warm()
    engine.run([[256, index, 5, 6] for index in range(20)], max_tokens=100)
    assert engine.counted["drafts_accepted"] > 5 * CHANCE * engine.counted["drafts_proposed"]

    head = (tmp_path / "model.safetensors").read_bytes()
    again = fit(tiny_model, "--out", tmp_path)
    assert again.returncode == 1 and "model.safetensors exists" in again.stderr
    assert (tmp_path / "model.safetensors").read_bytes() == head


@pytest.mark.parametrize(
    ("template", "words"),
    [(None, "has no chat template, and"), ("x" * 200 + CHAT_TEMPLATE, "take 243 of 160 tokens")],
    ids=["none", "long"],
)
def test_a_template_that_it_cannot_use_is_named(tiny_model, tmp_path, template, words):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    settings = folder / "tokenizer_config.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"chat_template": template}))
    with pytest.raises(ToolError, match=words):
        Fitter(folder).write_chats(deadline=0)
