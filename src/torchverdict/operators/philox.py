"""The random numbers of Inductor's kernels, each of which follows from a seed and its element's position.

All of its generators are Philox 4x32 with ten rounds (Salmon et al., "Parallel random numbers: as easy as 1, 2, 3").
They differ in how they cut the seed, and in how they turn the four words that it gives into a number.
"""

import math

import torch

from torchverdict.operators.rule import Arguments

_WORD, _SIGN_BIT = 0xFFFFFFFF, 0x80000000
_MULTIPLIERS, _KEY_STEPS, _ROUNDS = (0xD2511F53, 0xCD9E8D57), (0x9E3779B9, 0xBB67AE85), 10
# The largest float32 by which every 31-bit integer gives less than 1.
_TO_UNIT = 4.6566127342e-10
_SMALLEST_UNIFORM = 1e-7

Words = list[torch.Tensor]


def drawn(generator: str, arguments: Arguments, seed: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    """Return what `inductor_random` or `inductor_randint` with these arguments gives at the positions."""
    positions = positions + arguments.get("offset", 0)
    if "high" in arguments:
        words = _philox(seed & _WORD if generator == "cpp" else seed, positions)
        return _remainder(words[0] | (words[1] << 32), arguments["high"] - arguments["low"]).add(arguments["low"])
    is_normal = arguments["mode"] == "randn"
    if generator == "cpp":
        first, second = ((each & (_SIGN_BIT - 1)).float() * _TO_UNIT for each in _philox(seed & _WORD, positions)[:2])
        return _box_muller(1 - first, 1 - second)[0] if is_normal else first
    lanes = 4 if generator == "triton4x" else 1
    # Triton reads a word as a signed integer, and flips the bits of a negative one.
    words = [torch.where(each < _SIGN_BIT, each, _WORD - each) for each in _philox(seed, positions // lanes)]
    numbers = [each.float() * _TO_UNIT for each in words]
    if is_normal:
        pairs = zip(numbers[::2], numbers[1::2], strict=True)
        numbers = [each for first, second in pairs for each in _box_muller(first.clamp(min=_SMALLEST_UNIFORM), second)]
    return torch.stack(numbers[:lanes]).gather(0, (positions % lanes)[None])[0]


def _philox(seed: torch.Tensor, positions: torch.Tensor) -> Words:
    """Return the four 32-bit words that Philox gives at each position.

    A product of two words overflows int64, but keeps all its bits.
    """
    zero, keys = positions.new_zeros(()), [seed & _WORD, (seed >> 32) & _WORD]
    words = [positions & _WORD, zero, zero, zero]
    for _ in range(_ROUNDS):
        first, second = words[0] * _MULTIPLIERS[0], words[2] * _MULTIPLIERS[1]
        words = [
            ((second >> 32) ^ words[1] ^ keys[0]) & _WORD,
            second,
            ((first >> 32) ^ words[3] ^ keys[1]) & _WORD,
            first,
        ]
        keys = [key + step for key, step in zip(keys, _KEY_STEPS, strict=True)]
    return [each & _WORD for each in words]


def _remainder(unsigned: torch.Tensor, divisor: int) -> torch.Tensor:
    """Return the remainder of an int64 tensor whose bits stand for unsigned numbers."""
    return (unsigned % divisor + (unsigned < 0) * (2**64 % divisor) - divisor) % divisor


def _box_muller(first: torch.Tensor, second: torch.Tensor) -> Words:
    radius, angle = first.double().log().float().double().mul(-2).sqrt(), second.double() * math.tau
    return [(radius * angle.cos()).float(), (radius * angle.sin()).float()]
