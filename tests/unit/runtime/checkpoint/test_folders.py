"""Model folders that are broken, unusual, or saved by an editor."""

import codecs
import json
import os
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from pdserve_runtime.builtin.engine.start import load_network
from pdserve_runtime.builtin.server.tokenizer import ModelTokenizer
from pdserve_runtime.checkpoint.files import TOKEN_FILES, find_files
from pdserve_runtime.checkpoint.model import Model
from pdserve_runtime.errors import FatalError
from pdserve_runtime.web.errors import HttpError
from tests.support.checkpoints import CHAT_TEMPLATE, write_checkpoint

CHAT = [{"role": "user", "content": "Hi"}]
INDEX = "model.safetensors.index.json"
TEXT_FILES = [
    "added_tokens.json",
    "additional_chat_templates/default.jinja",
    "chat_template.jinja",
    "config.json",
    "generation_config.json",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
    INDEX,
]


def edit(path, **changes):
    before = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps(before | changes, indent=1))


def open_folder(folder):
    model = Model.open(folder, None, None)
    tokenizer = ModelTokenizer(folder, model.architecture.vocab_size)
    tokenizer.prove()
    return tokenizer


def folder_that_reads(name, folder):
    write_checkpoint(folder, vocab_size=260)
    edit(folder / "added_tokens.json", **{"<think>": 258})
    edit(folder / "special_tokens_map.json", bos_token="<|im_start|>")
    edit(folder / "generation_config.json", eos_token_id=3)
    if name.endswith(".jinja"):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text("{{ bos_token + 'a\nb' }}<think>\n" + CHAT_TEMPLATE + "\n")
    if name in (INDEX, "shard.safetensors"):
        shard = (folder / "model.safetensors").rename(folder / "shard.safetensors")
        edit(folder / INDEX, weight_map=dict.fromkeys(load_file(shard), shard.name))
    return folder


@pytest.mark.parametrize("name", [*TEXT_FILES, "model.safetensors", "shard.safetensors"])
def test_a_broken_file_is_never_an_absent_one(tmp_path, name):
    path = folder_that_reads(name, tmp_path) / name
    whole = path.read_bytes()
    open_folder(tmp_path)
    for damage, words in [
        (lambda: path.symlink_to("../../blobs/1f"), "a link to ../../blobs/1f, which is gone"),
        (lambda: path.symlink_to(path.name), "Too many levels"),
        (lambda: os.mkfifo(path), "not a file"),
        (lambda: path.write_text("version https://git-lfs.github.com/spec/v1\n"), "Git LFS"),
        (lambda: path.write_bytes(whole[: len(whole) // 2]), ""),
        (lambda: path.write_bytes(b"\xe9" + whole), ""),
        (path.touch, ""),
        (path.mkdir, "not a file"),
    ]:
        path.unlink()
        damage()
        with pytest.raises(FatalError, match=f"InvalidCheckpoint: {path}: .*{words}"):
            open_folder(tmp_path)


def test_a_broken_folder_of_templates_is_named(tmp_path):
    (write_checkpoint(tmp_path) / "additional_chat_templates").symlink_to("gone")
    with pytest.raises(FatalError, match="additional_chat_templates: a link to gone"):
        open_folder(tmp_path)


@pytest.mark.parametrize("name", TEXT_FILES)
def test_a_bom_and_crlf_change_nothing(tmp_path, name):
    def outcome():
        tokenizer = open_folder(tmp_path)
        prompt = tokenizer.render_chat(CHAT, {}) + "<think>"
        return tokenizer.encode(prompt, add_special_tokens=True), tokenizer.end_tokens

    path = folder_that_reads(name, tmp_path) / name
    clean = outcome()
    path.write_bytes(codecs.BOM_UTF8 + path.read_bytes().replace(b"\n", b"\r\n"))
    assert outcome() == clean


@pytest.mark.parametrize("name", ["chat_template.jinja", "additional_chat_templates/default.jinja"])
def test_the_list_of_token_files_is_what_the_tokenizer_reads(tmp_path, monkeypatch, name):
    folder = folder_that_reads(name, tmp_path)
    read, plain_open = set(), Path.open
    monkeypatch.setattr(Path, "open", lambda path, *how: read.add(path) or plain_open(path, *how))
    ModelTokenizer(folder, 260)
    token_files = [path for pattern in TOKEN_FILES for path in find_files(folder, pattern)]
    assert read == {folder / "config.json", *token_files}


def test_a_token_that_only_tokenizer_config_adds_is_one_token(tmp_path):
    folder = write_checkpoint(tmp_path, vocab_size=260)
    edit(folder / "tokenizer_config.json", added_tokens_decoder={258: {"content": "<think>"}})
    tokenizer = open_folder(folder)
    assert tokenizer.encode("<think>", add_special_tokens=True) == [258]
    assert tokenizer.inner.decode([258]) == "<think>"


def test_a_request_without_tools_gives_the_template_none(tmp_path):
    template = "{% if tools is not none %}TOOLS!{% endif %}chat"
    edit(write_checkpoint(tmp_path) / "tokenizer_config.json", chat_template=template)
    assert open_folder(tmp_path).render_chat(CHAT, {}) == "chat"


def test_end_tokens_are_those_of_transformers_and_the_tokenizer(tmp_path):
    folder = write_checkpoint(tmp_path, eos_token_id=5)
    assert open_folder(folder).end_tokens == (5, 257)
    edit(folder / "generation_config.json", eos_token_id=[3, 4])
    assert open_folder(folder).end_tokens == (3, 4, 257)


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        ("tokenizer_config.json", {"tokenizer_class": "BertTokenizer"}, "Unsupported.*BertTok"),
        ("tokenizer_config.json", {"sanitize_control_tokens": True}, "Unsupported.*sanitize"),
        ("tokenizer_config.json", {"fast_tokenizer_files": ["a"]}, "Unsupported.*fast_tokenizer"),
        ("adapter_config.json", {}, "Unsupported.*adapter_config.json"),
        ("tokenizer_config.json", {"added_tokens_decoder": {"x": {}}}, "added_tokens_decoder"),
        ("tokenizer_config.json", {"eos_token": 257}, "tokenizer_config.json: eos_token"),
        ("tokenizer_config.json", {"chat_template": [{"name": "default"}]}, "field `template`"),
        ("generation_config.json", {"eos_token_id": "2"}, "generation_config.json: .*eos_token_id"),
        (
            "tokenizer.json",
            {"model": {"type": "WordLevel", "vocab": {"a": 0}, "unk_token": "?"}},
            "cannot encode",
        ),
    ],
)
def test_what_we_cannot_follow_is_named(tmp_path, name, changes, words):
    edit(write_checkpoint(tmp_path) / name, **changes)
    with pytest.raises(FatalError, match=words):
        open_folder(tmp_path)


def test_cleaning_up_spaces_is_refused_only_where_transformers_does_it(tmp_path):
    edit(write_checkpoint(tmp_path) / "tokenizer_config.json", clean_up_tokenization_spaces=True)
    open_folder(tmp_path)
    edit(tmp_path / "tokenizer.json", model={"type": "WordLevel", "vocab": {}, "unk_token": "?"})
    with pytest.raises(FatalError, match=r"UnsupportedModel: .*clean_up_tokenization_spaces"):
        open_folder(tmp_path)


@pytest.mark.parametrize(
    ("template", "words"),
    [
        ("{% for m in messages %}", "does not compile"),
        ("{% break %}", "does not compile"),
        ("{{ messages[0].content.x.y }}", "fails on a chat of one question: .*'x'"),
        ("{{ raise_exception('never') }}", "never"),
        ("{# nothing #}", "no tokens"),
    ],
)
def test_a_template_that_never_works_is_refused(tmp_path, template, words):
    (write_checkpoint(tmp_path) / "chat_template.jinja").write_text(template)
    with pytest.raises(FatalError, match=f"InvalidCheckpoint: .*chat_template.jinja: .*{words}"):
        open_folder(tmp_path)


@pytest.mark.parametrize(
    ("template", "words"),
    [
        ("{{ raise_exception('system first') if messages[0].role != 'system' }}a", "system first"),
        (None, "no chat template"),
    ],
)
def test_a_chat_that_the_model_cannot_take_gives_a_400(tmp_path, template, words):
    edit(write_checkpoint(tmp_path) / "tokenizer_config.json", chat_template=template)
    tokenizer = open_folder(tmp_path)
    with pytest.raises(HttpError, match=words):
        tokenizer.render_chat(CHAT, {})


@pytest.mark.parametrize(
    ("size", "words"),
    [(200, "tokenizer.json: it gives token 255"), (257, r"token 257 \('<\|im_end\|>'\)")],
)
def test_a_tokenizer_that_does_not_fit_the_model_is_refused(tmp_path, size, words):
    with pytest.raises(FatalError, match=f"{words}.* vocab_size is {size}"):
        open_folder(write_checkpoint(tmp_path, vocab_size=size))


def test_a_padding_token_outside_the_model_does_no_harm(tmp_path):
    edit(write_checkpoint(tmp_path) / "tokenizer_config.json", pad_token="<pad>")
    assert open_folder(tmp_path).inner.token_to_id("<pad>") == 258


def test_a_copy_of_the_embedding_is_not_loaded_twice(tmp_path):
    file = (
        write_checkpoint(tmp_path, tie_word_embeddings=True, vocab_size=2000) / "model.safetensors"
    )
    weights = load_file(file)
    weights["lm_head.weight"] = weights["model.embed_tokens.weight"].copy()
    save_file(weights, file)
    assert "lm_head.weight" not in Model.open(tmp_path, None, None).weights
    weights["lm_head.weight"][-1, -1] += 1
    save_file(weights, file)
    assert "lm_head.weight" in Model.open(tmp_path, None, None).weights


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize(
    "name", ["model.embed_tokens.weight", "model.mtp_layers.0.input_proj.weight"]
)
def test_one_weight_that_is_not_finite_is_named(tmp_path, dtype, name):
    file = write_checkpoint(tmp_path, mtp=True, vocab_size=3000) / "model.safetensors"
    weights = {name: weight.astype(dtype) for name, weight in load_file(file).items()}

    def load_with(value):
        weights[name][-1, -1] = value
        save_file(weights, file)
        load_network(Model.open(tmp_path, tmp_path, None), "cpu")

    for value in (ml_dtypes.finfo(dtype).max, ml_dtypes.finfo(dtype).min):
        load_with(value)
    for value in (np.nan, -np.nan, np.inf, -np.inf):
        with pytest.raises(FatalError, match=f"model.safetensors: {name} holds NaN or infinity"):
            load_with(value)
