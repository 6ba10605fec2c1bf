"""Choosing the size at which a layer's graph runs, so that a few graphs serve all batches.

A call may use any bucket that is large enough, and the rest of that is *filler*. A new bucket saves filler
but costs a capture, which takes about as long as two eager calls. So the first calls capture readily, and
later ones less so: a size that first comes late is a rare one.
"""

from collections import Counter
from collections.abc import Collection

_STEPS_TO_DOUBLE = 16
_LEAST_TOKENS_IN_A_STEP = 32
_HEADROOM = 1 / 4  # of a bucket that is the largest so far, so that the next record needs no other
_LEAST_TOLERANCE, _MOST_TOLERANCE, _CALLS_TO_TOLERATE_ALL = 1 / 8, 1 / 2, 96
_CAPTURE = 2  # its time, in eager calls


def round_up(size: int, tokens_each: int = 1) -> int:
    """Returns the smallest bucket for `size` rows or columns, each of which has `tokens_each` tokens."""
    step = max(2 ** (size.bit_length() - 1) // _STEPS_TO_DOUBLE, _LEAST_TOKENS_IN_A_STEP // tokens_each, 1)
    return -(-size // step) * step


class Buckets:
    """The history of one sort of call, from which its buckets follow."""

    def __init__(self, tokens_each: int, break_even: int) -> None:
        """`break_even` is the number of tokens whose kernels take as long as Python does in an eager call."""
        self.tokens_each, self.break_even = tokens_each, break_even
        self._calls, self._wasted = 0, Counter[int]()

    def choose(self, size: int, captured: Collection[int]) -> int:
        """Returns the bucket for a call. If that is not in `captured`, it is worth a capture."""
        self._calls += 1
        tight = round_up(size, self.tokens_each)
        if tight in captured:
            return tight
        loose = min((bucket for bucket in captured if bucket > tight), default=None)
        if loose is None:
            return round_up(int(size * (1 + _HEADROOM)), self.tokens_each)
        self._wasted[tight] += (loose - tight) * self.tokens_each
        tolerance = min(max(self._calls / _CALLS_TO_TOLERATE_ALL, _LEAST_TOLERANCE), _MOST_TOLERANCE)
        is_worth_it = loose > tight * (1 + tolerance) or self._wasted[tight] >= _CAPTURE * self.break_even
        return tight if is_worth_it else loose
