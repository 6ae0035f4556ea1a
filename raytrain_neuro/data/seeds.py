"""Random streams named by what they are for, so that they don't depend on the order or place of use."""

import hashlib

import numpy as np

Key = tuple[int | str, ...]


def keyed_seed(*key: int | str) -> int:
    """A 63-bit seed that is the same in every process, whatever Python's hash seed."""
    text = "\0".join(map(str, key))
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little") >> 1


def keyed_generator(*key: int | str) -> np.random.Generator:
    return np.random.Generator(np.random.PCG64(keyed_seed(*key)))
