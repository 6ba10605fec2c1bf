"""The sizes, dtypes, placements and skews that a sweep draws from."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from benchmarks.case import Setting, Work, name_of

TRAFFIC = 200_000_000
Drawn = tuple[str, Callable[[Setting], Work]]  # a case's name, and its work


@dataclass(frozen=True)
class Data:
    """How a case's tensors lie in memory."""

    dtype: torch.dtype
    placement: str  # "offset": into a buffer; "sliced": the middle of a dimension that is longer
    margin: int  # by this many elements

    def __str__(self) -> str:
        return f"{name_of(self.dtype)} {self.placement}".removesuffix(" plain")

    def tensor(self, setting: Setting, *shape: int) -> Tensor:
        if self.placement == "offset":
            return setting.randn(math.prod(shape) + self.margin, dtype=self.dtype)[self.margin :].view(shape)
        if self.placement == "sliced":
            # The last dimension that is long: a margin round a short one is traffic that no kernel can skip.
            dim = max((d for d, size in enumerate(shape) if size >= 32), default=0)
            longer = [size + 2 * self.margin * (d == dim) for d, size in enumerate(shape)]
            return setting.randn(*longer, dtype=self.dtype).narrow(dim, self.margin, shape[dim])
        return setting.randn(*shape, dtype=self.dtype)


class Draw(random.Random):
    def between(self, low: int, high: int) -> int:
        """Uniform in the logarithm."""
        return round(low * (high / low) ** self.random())

    def extent(self, size: float, multiple: int) -> int:
        """About `size`: as often odd as a multiple, where it is large enough for one."""
        if self.random() < 0.5:
            return int(size) | 1
        return round(size / multiple) * multiple if size >= multiple else round(size)

    def data(self) -> Data:
        dtype = self.choice([torch.int8, torch.bfloat16, torch.float32])
        return Data(dtype, self.choice(["plain", "plain", "offset", "sliced"]), self.randint(1, 3))

    def width(self, data: Data) -> int:
        """In elements, of a row of 128 bytes to 32 KiB."""
        return self.extent(self.between(128, 32 << 10) / data.dtype.itemsize, 16)

    def skew(self) -> str:
        return self.choice(["uniform", "zipf", "hot row"])
