"""The hash chains that name KV: a chain starts at a request's salt, and each link adds tokens.

A collision would cause a wrong token, and clients choose both salts and tokens. So the hash is a
cryptographic one, a label keeps a salt from posing as a link, and every hash has the same length.
"""

import hashlib
from array import array

NO_SALT = bytes(hashlib.sha256().digest_size)


def hash_salt(salt: str | None) -> bytes:
    return NO_SALT if salt is None else hashlib.sha256(b"salt" + salt.encode()).digest()


def hash_tokens(before: bytes, tokens: list[int]) -> bytes:
    return hashlib.sha256(b"link" + before + array("I", tokens).tobytes()).digest()
