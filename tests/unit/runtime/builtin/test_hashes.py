from array import array

import pytest

from pdserve_runtime.builtin.engine.hashes import NO_SALT, hash_salt
from pdserve_runtime.builtin.engine.messages import Sampling, Submit
from pdserve_runtime.builtin.engine.sequence import Sequence

BLOCK = 4
FIRST, SECOND = [1, 2, 3, 4], [5, 6, 7, 8]


def names(tokens, salt=None):
    sequence = Sequence(Submit(0, tokens, Sampling(1), salt=hash_salt(salt)))
    return {*sequence.prefix_keys(len(tokens) // BLOCK, BLOCK, 0), sequence.prompt_digest()}


@pytest.mark.parametrize("start", [b"", NO_SALT, b"link" + NO_SALT])
def test_a_salt_that_spells_a_block_does_not_stand_for_it(start):
    salt = (start + array("I", FIRST).tobytes()).decode()
    assert not names(SECOND, salt) & names(FIRST + SECOND)


def test_tokens_that_spell_a_salt_do_not_stand_for_it():
    for spelling in (hash_salt("abcd"), b"saltabcd" * 2, b"abcd" * BLOCK):
        assert not names([*array("I", spelling), *SECOND]) & names(SECOND, "abcd")
