"""Cheap modules that take the place of a twin's large parts."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers.utils.generic import ModelOutput

_RANK = 16


def draw(*shape: int) -> Tensor:
    """Returns normal random values in float32 that bfloat16 holds exactly."""
    return torch.randn(shape, dtype=torch.bfloat16).float()


class Stub(nn.Module):
    """A module for which no hook runs, not even a global one."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.forward(*args, **kwargs)


class Projection(Stub):
    """Stands in for a linear layer of any size, as a random map of low rank."""

    def __init__(self, in_features: int, out_features: int) -> None:
        super().__init__()
        self.in_features, self.out_features = in_features, out_features
        self.factors = draw(_RANK, in_features) / in_features**0.5, draw(out_features, _RANK) / _RANK**0.5

    @property
    def weight(self) -> Tensor:
        """For code that asks a layer for its dtype or device."""
        return self.factors[0].new_empty(())

    def forward(self, x: Tensor) -> Tensor:
        first, second = self.factors
        return torch._C._nn.linear(torch._C._nn.linear(x, first.to(x.dtype)), second.to(x.dtype))


class TokenWise(Stub):
    """Stands in for any function of each token. It is not linear, so calling it out of order shows.

    As a bank of experts it also takes the routes, and its result depends on them.
    """

    def forward(self, x: Tensor, *routes: Tensor) -> Tensor:
        return x * torch.sigmoid(x + math.prod(routes).sum(-1, keepdim=True) if routes else x)  # type: ignore


@dataclass
class Output(ModelOutput):
    """Stands in for what a language model returns. It has the last hidden state, and None for the rest."""

    last_hidden_state: Tensor | None = None

    def __getattr__(self, name: str) -> None:
        if name.startswith("_"):
            raise AttributeError(name)
