"""How a model's folder says that its answers are generated, where a request does not say."""

from pathlib import Path

import msgspec

from pdserve_runtime.builtin.server.requests import Length, SamplingFields, Stops, without_nulls
from pdserve_runtime.checkpoint.files import checked, generation_file, invalid, read_json
from pdserve_runtime.errors import FatalError
from pdserve_runtime.web.bodies import Count

# Settings by which transformers picks other tokens, and the values with which it does not.
LACKING_SETTINGS: dict[str, tuple[object, ...]] = {
    "bad_words_ids": ([],),
    "constraints": (),
    "dola_layers": (),
    "encoder_no_repeat_ngram_size": (0,),
    "encoder_repetition_penalty": (1,),
    "epsilon_cutoff": (0,),
    "eta_cutoff": (0,),
    "exponential_decay_length_penalty": (),
    "force_bos_token_to_be_generated": (False,),
    "force_words_ids": (),
    "forced_bos_token_id": (),
    "forced_eos_token_id": (),
    "guidance_scale": (1,),
    "is_assistant": (False,),
    "max_time": (),
    "no_repeat_ngram_size": (0,),
    "num_beams": (1,),
    "penalty_alpha": (0,),
    "sequence_bias": ([], {}),
    "token_healing": (False,),
    "top_h": (),
    "typical_p": (1,),
    "watermarking_config": (),
}


class ModelDefaults(SamplingFields, kw_only=True):
    max_new_tokens: Length | None = None
    min_new_tokens: Count | None = None
    min_length: Count = 0  # counts the prompt too
    stop_strings: Stops = ""
    suppress_tokens: tuple[Count, ...] = ()
    begin_suppress_tokens: tuple[Count, ...] = ()

    @property
    def sampling(self) -> SamplingFields:
        return msgspec.convert(self, SamplingFields, from_attributes=True)


def read_defaults(folder: Path, vocab_size: int) -> ModelDefaults:
    path = generation_file(folder)
    settings = without_nulls(read_json(path))
    for name, harmless in LACKING_SETTINGS.items():
        if name in settings and settings[name] not in harmless:
            found = f"{path.name} sets {name} to {settings[name]!s:.60}"
            raise FatalError("UnsupportedModel", f"{found}, which the builtin engine lacks")
    defaults = checked(path, settings, ModelDefaults)
    suppressed = {*defaults.suppress_tokens, *defaults.begin_suppress_tokens}
    if max(suppressed, default=0) >= vocab_size or len(suppressed) == vocab_size:
        raise invalid(
            path,
            "suppress_tokens and begin_suppress_tokens must name tokens of the vocabulary of "
            f"{vocab_size}, and not all of them",
        )
    return defaults
