"""The order of samples: a pure function of the seed, the epoch and the position, which costs no memory."""

import hashlib

_ROUNDS = 8


def shuffled_index(position: int, length: int, seed: int, epoch: int) -> int:
    """The sample at a position of an epoch. Over all positions, each sample comes once.

    A Feistel network permutes the numbers below a power of four. Applying it again until the result is
    below `length` turns that into a permutation of `range(length)`.
    """
    half_bits = max(2, ((length - 1).bit_length() + 1) // 2)
    mask = (1 << half_bits) - 1
    index = position
    while True:
        left, right = index >> half_bits, index & mask
        for round_ in range(_ROUNDS):
            digest = hashlib.blake2b(f"{seed},{epoch},{round_},{right}".encode(), digest_size=8).digest()
            left, right = right, (left + int.from_bytes(digest, "little")) & mask
        index = left << half_bits | right
        if index < length:
            return index
