"""The engines that ours is measured against, each in fp32 on one thread."""

import time
from collections.abc import Callable
from pathlib import Path

import gguf
import llama_cpp
import numpy as np
import torch
import transformers

from tests.support import reference


def timed(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


class Transformers:
    """A bare loop over the model, which is faster than `generate`."""

    def __init__(self, folder: Path) -> None:
        torch.set_num_threads(1)
        self._model = reference.load(folder)

    def prefill(self, prompt: list[int]) -> float:
        return timed(lambda: self._step(torch.tensor([prompt]), transformers.DynamicCache()))

    def decode(self, prompts: list[list[int]], steps: int) -> tuple[float, list[int]]:
        """Times `steps` steps after the first token. Also returns the first prompt's tokens."""
        cache = transformers.DynamicCache()
        tokens = [self._step(torch.tensor(prompts), cache)]
        seconds = timed(
            lambda: [tokens.append(self._step(tokens[-1], cache)) for _ in range(steps)]
        )
        return seconds, torch.cat(tokens, 1)[0].tolist()

    @torch.inference_mode()
    def _step(self, tokens: torch.Tensor, cache: transformers.DynamicCache) -> torch.Tensor:
        return self._model(tokens, past_key_values=cache, logits_to_keep=1).logits.argmax(-1)


class LlamaCpp:
    def __init__(self, folder: Path, scratch: Path) -> None:
        self._vocab = _write_gguf(reference.load(folder), scratch / "model.gguf")
        llama_cpp._logger.set_verbose(False)
        llama_cpp.llama_backend_init()
        model = llama_cpp.llama_model_load_from_file(
            bytes(scratch / "model.gguf"), llama_cpp.llama_model_default_params()
        )
        settings = llama_cpp.llama_context_default_params()
        settings.n_ctx, settings.n_seq_max = 8 * 768, 8
        settings.n_threads = settings.n_threads_batch = 1
        settings.type_k = settings.type_v = llama_cpp.GGML_TYPE_F32
        self._context = llama_cpp.llama_init_from_model(model, settings)
        self._batch = llama_cpp.llama_batch_init(2048, 0, 1)

    def prefill(self, prompt: list[int]) -> float:
        return timed(lambda: self._step([prompt], 0))

    def decode(self, prompts: list[list[int]], steps: int) -> tuple[float, list[int]]:
        tokens = [self._step(prompts, 0)]
        positions = range(len(prompts[0]), len(prompts[0]) + steps)
        seconds = timed(lambda: [tokens.append(self._step(tokens[-1], at)) for at in positions])
        return seconds, [step[0][0] for step in tokens]

    def _step(self, rows: list[list[int]], start: int) -> list[list[int]]:
        if not start:
            llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self._context), False)
        batch, width = self._batch, len(rows[0])
        batch.n_tokens = len(rows) * width
        for index in range(batch.n_tokens):
            row, column = divmod(index, width)
            batch.token[index], batch.pos[index] = rows[row][column], start + column
            batch.n_seq_id[index], batch.seq_id[index][0] = 1, row
            batch.logits[index] = column == width - 1
        assert llama_cpp.llama_decode(self._context, batch) == 0
        lasts = range(width - 1, batch.n_tokens, width)
        logits = (llama_cpp.llama_get_logits_ith(self._context, index) for index in lasts)
        return [[int(np.ctypeslib.as_array(row, [self._vocab]).argmax())] for row in logits]


def _write_gguf(model: transformers.PreTrainedModel, file: Path) -> int:
    """Writes the model with no tokenizer, since only token ids are used. Returns its vocab size."""
    config = model.config
    writer = gguf.GGUFWriter(file, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        values = weight.numpy()
        if "q_proj" in name or "k_proj" in name:  # llama.cpp rotates neighbours, not halves
            halves = values.reshape(-1, 2, config.head_dim // 2, config.hidden_size)
            values = halves.swapaxes(1, 2).reshape(values.shape)
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return config.vocab_size
