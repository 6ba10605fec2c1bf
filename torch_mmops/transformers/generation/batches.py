"""A batch that is being decoded: which of its sequences are still computed, and in which step's buffers."""

from typing import Any

import torch
from torch import Tensor

from torch_mmops.transformers.generation import states
from torch_mmops.transformers.generation.pages import Pages
from torch_mmops.transformers.generation.step_cache import ENDED, Buffers
from torch_mmops.transformers.generation.steps import Runner


class Batch:
    """The rows of the buffers hold the live sequences, in order, and then filler rows that have ended."""

    def __init__(
        self, model: Any, runner: Runner, cache: Any, mask: Tensor, samples: int, inputs: dict[str, Tensor]
    ) -> None:
        """Takes over the cache of a prefill, whose rows are each the prompt of `samples` sequences."""
        self.model, self.runner, self._cache = model, runner, cache
        layers = [cache.layers[index] for index in runner.program.layouts]
        self.pages = pages = Pages(layers, list(runner.program.layouts.values()), mask, samples)
        self.live = list(range(len(pages.firsts)))
        counts = torch.tensor([pages.end + 1, pages.length], device="cpu")
        sequences = torch.arange(len(self.live), device=mask.device)
        recurrent = states.mapped(states.of(cache), lambda x: x.repeat_interleave(samples, 0))
        self._load(inputs, recurrent, pages.newest_addresses(0), pages.firsts, sequences, counts)

    @property
    def buffers(self) -> Buffers:
        return self._step.buffers

    def _load(
        self,
        inputs: dict[str, Tensor],
        recurrent: states.States,
        table: Tensor,
        firsts: Tensor,
        sequences: Tensor,
        counts: Tensor,
    ) -> None:
        """Takes a step that fits the live sequences and their next page, and fills its buffers."""
        rows = len(self.live)
        self._step = self.runner.step(self.model, rows, self.pages.columns + 1)
        buffers = self.buffers
        for name, values in inputs.items():
            # A filler's position counts the steps too, and must not pass the end of a table of embeddings.
            buffers.inputs[name].zero_()[..., :rows, :] = values
        for target, values in zip(states.tensors(buffers.states), states.tensors(recurrent), strict=True):
            (target[:rows] if target.dim() else target).copy_(values)
        buffers.table[:, :rows, : table.shape[2]] = table
        buffers.firsts[:rows], buffers.sequences[:rows] = firsts, sequences
        buffers.firsts[rows:] = ENDED
        buffers.counts.copy_(counts, non_blocking=True)

    def keep(self, sequences: list[int]) -> None:
        """Goes on with only these of the live sequences."""
        old, row_of = self.buffers, {sequence: row for row, sequence in enumerate(self.live)}
        rows = torch.tensor([row_of[sequence] for sequence in sequences], device="cpu")
        rows, self.live = rows.to(old.firsts.device, non_blocking=True), sequences
        inputs = {name: values[..., rows, :] for name, values in old.inputs.items()}
        table = old.table[:, rows, : self.pages.columns]
        recurrent = states.mapped(old.states, lambda x: x[rows])
        self._load(inputs, recurrent, table, old.firsts[rows], old.sequences[rows], old.counts)

    def step(self) -> Tensor:
        """Runs the model on the buffers' tokens. Returns the live sequences' logits, until the next step."""
        pages, rows = self.pages, len(self.live)
        if pages.is_full:
            if pages.columns == self.buffers.table.shape[2]:
                self.keep(self.live)
            column = pages.columns
            pages.grow(self.buffers.sequences[:rows].clone())
            self.buffers.table[:, :rows, column : column + 1] = pages.newest_addresses(column)
        pages.end += 1
        return self.runner.run(self.model, self._step)[:rows]

    def restore(self) -> None:
        """Fills the prefill's cache again, as stock's steps would have. A dropped sequence gets zeros."""
        self.pages.restore()
        count, sequences = len(self.pages.firsts), self.buffers.sequences[: len(self.live)]

        def by_sequence(x: Tensor) -> Tensor:
            return x.new_zeros(count, *x.shape[1:]).index_copy_(0, sequences, x[: len(sequences)])

        for index, layer in states.mapped(self.buffers.states, by_sequence).items():
            self._cache.layers[index] = layer
