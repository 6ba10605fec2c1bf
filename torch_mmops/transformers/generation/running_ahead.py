"""The loop for calls whose tokens are chosen on the device. The host reads them a few steps late."""

import math
from collections import deque
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_mmops.transformers.generation.batches import Batch
from torch_mmops.transformers.generation.sampling import Rules, Sampler

# The steps that are queued behind the one whose tokens the host waits for, by the type of device. One would
# keep a GPU busy, and the second covers a step that adds pages. That many may run past the end.
STEPS_AHEAD = {"cuda": 2, "cpu": 0}
_NO_DISTRIBUTION = "probability tensor contains either `inf`, `nan` or element < 0"


class _Queued(NamedTuple):
    sequences: list[int]
    tokens: Tensor
    """On the host, once `ready` has happened."""
    ready: Any
    generator_state: Any
    """After the step's draw."""


def decode(batch: Batch, logits: Tensor, prompts: Tensor, rules: Rules, pad: Any, streamer: Any) -> Tensor:
    """Returns the prompts with their new tokens, given the logits of the first. `pad` follows a stop."""
    device, (count, length) = prompts.device, prompts.shape
    sampler, budget = Sampler(rules, prompts, logits.shape[1]), max(rules.max_length - length, 1)
    generator = torch.cuda.default_generators[device.index] if prompts.is_cuda else torch.default_generator
    stops, filler = (set(), 0) if rules.stops is None else (set(rules.stops.flatten().tolist()), int(pad))
    # A step that stock would not run may not pass the model's last position, where a lookup would fail.
    early = min(budget, (rules.positions or math.inf) - batch.pages.length + 1)
    queue, made, live = deque[_Queued](), list[list[int]](), set(batch.live)

    def enqueue() -> None:
        number = len(made) + len(queue)
        scores = batch.step() if number else logits
        with batch.runner.turn():  # during a capture, torch's generator refuses other threads
            sampler.draw_noise()
            state = generator.get_state() if rules.is_random else None
        tokens = sampler.choose(scores, batch.buffers, length + number).to("cpu", non_blocking=True)
        ready = torch.cuda.current_stream(device).record_event() if prompts.is_cuda else None
        queue.append(_Queued(batch.live, tokens, ready, state))

    last = None
    try:
        while live and len(made) < budget:
            if len(live) < len(batch.live):
                batch.keep(sorted(live))
            while not queue or (len(queue) <= STEPS_AHEAD[device.type] and len(made) + len(queue) < early):
                enqueue()
            last, column = queue.popleft(), [filler] * count
            if last.ready:
                last.ready.synchronize()
            for sequence, token in zip(last.sequences, last.tokens.tolist(), strict=True):
                if sequence in live:
                    column[sequence] = token
                    if token < 0:
                        raise RuntimeError(_NO_DISTRIBUTION)
                    if token in stops:
                        live.remove(sequence)
            made.append(column)
            if streamer is not None:
                streamer.put(torch.tensor(column, device="cpu"))
    finally:
        if rules.is_random and last and queue:  # it has drawn for steps that stock would not have run
            with batch.runner.turn():
                if torch.equal(generator.get_state(), queue[-1].generator_state):  # and no one else has since
                    generator.set_state(last.generator_state)
    if streamer is not None:
        streamer.end()
    return torch.cat([prompts, torch.tensor(made, device="cpu").T.to(device)], 1)
