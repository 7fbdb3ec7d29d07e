"""A stock engine's identity covers every byte that it may read, and equal copies share it."""

import os
import shutil
import time
from types import SimpleNamespace

import pytest

from pdserve_runtime.contract.fastdeploy import FASTDEPLOY_MODULE, FastDeploySettings
from pdserve_runtime.errors import FatalError
from pdserve_runtime.sidecar.fastdeploy.identity import FastDeployCheckpoint
from pdserve_runtime.sidecar.model_files import changed_between
from tests.support.fastdeploy_pods import fastdeploy_config

FIELDS = {
    "model.safetensors": "weights",
    "rank0/model_state.pdparams": "weights",
    "mtp/model.safetensors": "MTP weights",
    "mtp/config.json": "MTP weights",
    "tokenizer.json": "tokenizer.json",
    "tokenizer.model": "tokenizer.model",
    "chat_template.jinja": "chat_template.jinja",
    "generation_config.json": "generation_config.json",
    "scales/kv_cache_scale.json": "other files",
    "tokenization_custom.py": "other files",
}


def write(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    return write(tmp_path / "model", dict.fromkeys(FIELDS, bytes(100_000)) | {"config.json": b"{}"})


def checkpoint(folder, *args):
    config = fastdeploy_config(folder, "decode", speculative={"method": "mtp"})
    server = SimpleNamespace(alive=True, start_time=time.time())
    words = ["tini", "--", "python", "-m", FASTDEPLOY_MODULE, *map(str, args), ""]
    return FastDeployCheckpoint(config, FastDeploySettings(**config.engine_settings), server, words)


def identity(folder, *args):
    return checkpoint(folder, *args).identity()


@pytest.mark.parametrize(("file", "field"), FIELDS.items())
def test_one_byte_of_any_file_is_named(model, file, field):
    before = identity(model)
    (model / file).write_bytes(bytes(3000) + b"1" + bytes(96_999))
    assert [name for name, value in identity(model).items() if before[name] != value] == [field]


def test_equal_copies_are_equal(model, tmp_path):
    copy = shutil.copytree(model, tmp_path / "copy")
    clutter = [".git/lfs/a.safetensors", ".cache/huggingface/x.metadata", "._model.safetensors"]
    clutter += ["__pycache__/a.pyc", "lost+found/1", "README.md", "mtp/.DS_Store"]
    write(copy, dict.fromkeys(clutter, b"x") | {"config.json": b'{"_name_or_path": "/here"}\r\n'})
    for name in ("model.safetensors", "scales"):
        (copy / name).symlink_to((copy / name).rename(tmp_path / name))
    (copy / "rank0/up").symlink_to("..")
    os.mkfifo(copy / "pipe")
    assert list(identity(copy).items()) == list(identity(model).items())


@pytest.mark.parametrize(
    ("flag", "named", "file"),
    [("--tokenizer", "own", "own/tokenizer.json"), ("--chat-template", "a.jinja", "a.jinja")],
)
def test_the_bytes_that_a_flag_names_count_and_their_place_does_not(model, flag, named, file):
    first, second = (write(model.with_name(name), {file: b"one"}) for name in "ab")
    before = identity(model, flag, first / named)
    assert before.keys() - identity(model).keys() == {flag}
    assert identity(model, flag, "/overruled", f"{flag[:-2]}={second / named}") == before

    loading = checkpoint(model, flag, first / named)
    loading.identity()
    (first / file).write_bytes(b"other")
    with pytest.raises(FatalError, match=f"CacheMismatch: {first / file} changed"):
        loading.confirm()
    after = identity(model, flag, first / named)
    assert [name for name in after if after[name] != before[name]] == [flag]


def test_a_template_that_is_spelt_out_counts(model):
    texts = ["{{ a }}", "{{ b }}", "/{{ a }}" + "x" * 1000]
    assert len({identity(model, "--chat-template", text)["--chat-template"] for text in texts}) == 3


def test_weights_beside_a_tokenizer_and_other_flags_do_not_count(model, tmp_path):
    own = write(tmp_path / "own", {"tokenizer.json": b"{}"})
    before = identity(model, "--tokenizer", own)
    write(own, {"model.safetensors": b"1"})
    assert identity(model, "--tokenizer", own, "--tokenizer-base-url", "/a") == before


@pytest.mark.parametrize("flag", ["--tokenizer", "--chat-template"])
@pytest.mark.parametrize("value", ["/absent", "org/name", "."])
def test_a_path_that_the_supervisor_cannot_see_is_told_with_the_way_to_mount_it(model, flag, value):
    with pytest.raises(FatalError, match=f"ModelNotFound: .*{flag} {value}; .*model.volume"):
        identity(model, flag, value)


def test_a_broken_link_is_not_an_absent_file(model):
    (model / "vocab.json").symlink_to("gone")
    with pytest.raises(FatalError, match=r"InvalidCheckpoint: .*vocab.json: a link to gone"):
        identity(model)


def test_a_link_above_the_folder_counts_as_a_change(model, tmp_path):
    (link := tmp_path / "current").symlink_to(model)
    made = link.lstat().st_ctime
    assert link in changed_between(link / "mtp", made - 1e-3, made)
    assert changed_between(link / "mtp", made + 1, made + 2) == []
