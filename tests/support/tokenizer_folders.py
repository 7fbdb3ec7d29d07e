"""Generates a model's tokenizer files, templates and chats, in the many forms that people save."""

import json

from tokenizers import (
    AddedToken,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
)

from tests.support.checkpoints import CHAT_TEMPLATE, TINY_LLAMA

MARKS = [
    "<s>",
    "</s>",
    "<unk>",
    "<|endoftext|>",
    "<|im_start|>",
    "<|im_end|>",
    "<think>",
    "[PAD]",
    "é!",
    "<a▁b>",
    "the",
]
WORDS = [
    "the",
    " the",
    "  ",
    " ",
    "\n",
    "\n\n",
    "12",
    " 1",
    "e\u0301",
    "é",
    "語",
    "🙂",
    "'s",
    "'S",
    " .",
    "The",
    "he",
    "!\n",
]
FAMILIES = {
    "llama": "LlamaForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "ernie4_5": "Ernie4_5ForCausalLM",
    "mimo": "MiMoForCausalLM",
}
CLASSES = [
    "PreTrainedTokenizerFast",
    "TokenizersBackend",
    "LlamaTokenizer",
    "LlamaTokenizerFast",
    "Qwen2Tokenizer",
    "Qwen2TokenizerFast",
    "GPT2Tokenizer",
]
TEMPLATE_PARTS = [
    "{% if tools is not none %}TOOLS!{% endif %}"
    "{% if documents is defined %}{{ documents }}{% endif %}",
    "{{ bos_token }}{{ eos_token }}|{{ unk_token }}|{{ pad_token is defined }}|{{ image_token }}",
    "{{ extra_special_tokens }}{{ additional_special_tokens }}{{ add_bos_token }}",
    "{{ messages | tojson }}",
    "{{ messages[0] | tojson(true, 1) }}{{ messages[-1] | tojson(indent=2, sort_keys=true) }}",
    "{% set n = 1 %}{% generation %}{% set n = 2 %}{{ n }}{% endgeneration %}{{ n }}",
    "{% for m in messages %}\n  {% if loop.index > 2 %}{% break %}{% endif %}\n"
    "  {{ m.thinking }}/{{ m.reasoning_content }}/{{ m.name is defined }}\n{% endfor %}\n",
    "{% set seen = namespace(n=0) %}{% for m in messages %}{% set seen.n = seen.n + 1 %}"
    "{% endfor %}{{ seen.n }}",
    "{% if enable_thinking is defined and not enable_thinking %}<think>\r\n{% endif %}",
    "{{ strftime_now(format='%%') }}{{ dict(a=1) }}",
]


def write_tokenizer_folder(folder, rng):
    folder.mkdir()

    def save(name, content):
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))

    model_type = rng.choice(["llama", *FAMILIES])
    config = {"model_type": model_type, "architectures": [FAMILIES[model_type]]}
    save("config.json", TINY_LLAMA | config | _some(rng, 0.2, tokenizer_class=rng.choice(CLASSES)))
    tokenizer = _tokenizer(rng)
    save("tokenizer.json", tokenizer.to_str())
    numbers = {t.content: n for n, t in tokenizer.get_added_tokens_decoder().items()}
    for count, mark in enumerate(rng.sample(MARKS, 3)):
        numbers.setdefault(mark, tokenizer.get_vocab_size() + count)

    if rng.random() < 0.9:
        save("tokenizer_config.json", _settings(rng, numbers))
    if rng.random() < 0.5:
        save("special_tokens_map.json", _special_tokens(rng, lambda mark: _flags(rng, mark)))
    if rng.random() < 0.4:
        save("added_tokens.json", numbers)
    if rng.random() < 0.4:
        save("chat_template.jinja", _template(rng))
    if rng.random() < 0.2:
        (folder / "additional_chat_templates").mkdir()
        save(f"additional_chat_templates/{rng.choice(['default', 'rag'])}.jinja", _template(rng))
    return folder


def text(rng):
    return "".join(rng.choice(rng.choice([WORDS, WORDS, MARKS])) for _ in range(rng.randrange(12)))


def chat(rng):
    def message():
        reasoning = {key: text(rng) for key in ("reasoning_content", "thinking", "reasoning")}
        role = rng.choice(["system", "user", "assistant"])
        return {"role": role, "content": text(rng)} | _some(rng, 0.2, name=None, **reasoning)

    variables = _some(rng, 0.5, add_generation_prompt=True, enable_thinking=False)
    variables |= _some(rng, 0.1, bos_token="B", documents=[{"text": "a"}])
    return [message() for _ in range(rng.randint(1, 4))], variables


def _some(rng, chance, **candidates):
    return {key: value for key, value in candidates.items() if rng.random() < chance}


def _flags(rng, mark, *more):
    names = ("lstrip", "rstrip", "single_word", "normalized", *more)
    return {"content": mark} | _some(rng, 0.7, **{name: rng.random() < 0.4 for name in names})


def _tokenizer(rng):
    byte_level = rng.random() < 0.5
    if byte_level:
        space, line, alphabet = "Ġ", "Ċ", sorted(pre_tokenizers.ByteLevel.alphabet())
    else:
        space, line = "▁", "\n"
        alphabet = [*MARKS[:3], *(f"<0x{byte:02X}>" for byte in range(256)), *"▁\nthe12'sS.!"]
    merges = [
        ("t", "h"),
        ("th", "e"),
        (space, "the"),
        (space, space),
        (line, line),
        ("1", "2"),
        (space, "1"),
        ("'", "S"),
        ("!", line),
    ]
    pieces = [*alphabet, *map("".join, merges), "he"]
    options = {"ignore_merges": rng.random() < 0.3}
    if not byte_level:
        options |= {"unk_token": "<unk>", "byte_fallback": rng.random() < 0.8}
    tokenizer = Tokenizer(models.BPE({p: i for i, p in enumerate(pieces)}, merges, **options))
    if byte_level:
        tokenizer.normalizer = rng.choice([None, normalizers.NFC(), normalizers.Lowercase()])
        steps = [pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(rng.random() < 0.3)]
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps[rng.randrange(2) :])
        tokenizer.decoder = rng.choice(
            [decoders.ByteLevel(), decoders.Sequence([decoders.ByteLevel()])]
        )
    else:
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        tokenizer.normalizer = normalizers.Sequence(steps)
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=1)])
    marks = rng.sample(MARKS, rng.randint(1, 5))
    tokenizer.add_tokens([AddedToken(**_flags(rng, mark, "special")) for mark in marks])
    first = processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", tokenizer.token_to_id(marks[0]))]
    )
    tokenizer.post_processor = rng.choice(
        [None, first, processors.Sequence([processors.ByteLevel(), first])]
    )
    if rng.random() < 0.2:
        tokenizer.enable_truncation(3)
    if rng.random() < 0.2:
        tokenizer.enable_padding(length=40)
    return tokenizer


def _special_tokens(rng, in_full):
    def token():
        mark = rng.choice(MARKS)
        return rng.choice([mark, mark, in_full(mark), None])

    names = ("bos_token", "eos_token", "unk_token", "pad_token", "image_token", "audio_token")
    extra = rng.choice([[], rng.sample(MARKS, 2), {}, {"image_token": rng.choice(MARKS)}])
    lists = {"additional_special_tokens": rng.sample(MARKS, 2), "extra_special_tokens": extra}
    return _some(rng, 0.4, **{name: token() for name in names}, **lists)


def _settings(rng, numbers):
    switches = (
        "add_bos_token",
        "add_eos_token",
        "add_prefix_space",
        "legacy",
        "clean_up_tokenization_spaces",
    )
    templates = [{"name": name, "template": _template(rng)} for name in ("tool_use", "default")]
    return (
        _special_tokens(rng, lambda mark: _flags(rng, mark, "special") | {"__type": "AddedToken"})
        | _some(rng, 0.5, **{name: rng.random() < 0.5 for name in switches})
        | _some(
            rng,
            0.5,
            added_tokens_decoder={
                n: _flags(rng, mark, "special") for mark, n in numbers.items() if rng.random() < 0.8
            },
        )
        | _some(
            rng,
            0.8,
            tokenizer_class=rng.choice(CLASSES),
            chat_template=rng.choice([_template(rng), templates]),
        )
        | _some(rng, 0.1, split_special_tokens=True, model_max_length=4)
    )


def _template(rng):
    return "".join(rng.sample([*TEMPLATE_PARTS, CHAT_TEMPLATE], 4))
