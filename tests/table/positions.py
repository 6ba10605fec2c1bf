"""The references here are plain loops. tests/models compares the ops with transformers' own."""

import itertools

import torch

import torch_mmops as mm

from table.entry import Entry

GRIDS = torch.tensor([[1, 4, 6], [2, 2, 10], [1, 14, 2], [3, 6, 6]])
PATCHES, FRAMES, WINDOWS = int(GRIDS.prod(1).sum()), 7, 24


def grids(m):
    return m.place(GRIDS[m.distinct(4, 4)])


def frames_of(grids):
    return [(h, w) for t, h, w in grids.tolist() for _ in range(t)]


def places(grids, merge):
    for h, w in frames_of(grids):
        for top, left, i, j in itertools.product(
            range(0, h, merge), range(0, w, merge), range(merge), range(merge)
        ):
            yield top + i, left + j, h, w


def positions_reference(grids, size, merge=2):
    return torch.tensor([place[:2] for place in places(grids, merge)])


def interpolation_reference(grids, side, size, merge=2):
    places_ = torch.tensor(list(places(grids, merge)), dtype=torch.float64)
    at = places_[:, :2] * (side - 1) / (places_[:, 2:] - 1).clamp(min=1)
    taps = (at.floor()[..., None] + torch.arange(2)).clamp(max=side - 1).long()
    weights = torch.stack([1 - at.frac(), at.frac()], -1)
    return (taps[:, 0, :, None] * side + taps[:, 1, None]).flatten(1), (
        weights[:, 0, :, None] * weights[:, 1, None]
    ).flatten(1)


def running_total(lengths):
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)


def windows_reference(grids, window, size, windows, merge=2):
    cells = torch.arange(size // merge**2).split([h * w // merge**2 for h, w in frames_of(grids)])
    frames = [frame.view(h // merge, -1) for frame, (h, _) in zip(cells, frames_of(grids), strict=True)]
    parts = [
        part.flatten() for frame in frames for band in frame.split(window) for part in band.split(window, 1)
    ]
    return torch.cat(parts), running_total(len(part) * merge**2 for part in parts)


def mrope_sample(m):
    """Two rows, each with an image next to a video, some text, and padding at both ends and in the middle."""
    images, videos = GRIDS[[0, 2]][m.distinct(2, 2)], GRIDS[[1, 3]][m.distinct(2, 2)]
    types = torch.zeros(2, m.n + 40, dtype=torch.int32)
    for row, image, video in zip(
        types, (images.prod(1) // 4).tolist(), (videos.prod(1) // 4).tolist(), strict=True
    ):
        row[3 : 3 + image], row[3 + image : 3 + image + video] = 1, 2
    mask = (types > 0) | (m.draw(0, 4, *types.shape) > 0)
    return *map(m.place, (types, images, videos, mask)), 2, 1, m.ints(1, 9, 2), False


def mrope_reference(types, images, videos, mask, merge, merged_frames, time_steps, frames_are_apart):
    grids = {
        1: zip(images.tolist(), itertools.repeat(1)),
        2: zip(videos.tolist(), time_steps.tolist(), strict=True),
    }
    positions = torch.zeros(3, *types.shape, dtype=torch.int64)
    for b, row in enumerate(types):
        real, found, cursor = row[mask[b]].tolist(), [], 0
        while len(found) < len(real):
            (t, h, w), step = next(grids[kind]) if (kind := real[len(found)]) else ((1, merge, merge), 1)
            cells = itertools.product(range(0, t * step, step), range(h // merge), range(w // merge))
            found += [[cursor + i for i in cell] for cell in cells]
            cursor += max(h, w) // merge
        positions[:, b, mask[b]] = torch.tensor(found).T
    return positions, (positions.amax((0, 2)) + 1 - mask.sum(1))[:, None]


def entry(function, sample, reference, **options):
    return Entry(function, sample, reference, dtypes=(torch.int64,), differentiable=False, **options)


ENTRIES = [
    entry(mm.patch_positions, lambda m: (grids(m), PATCHES), positions_reference),
    entry(mm.patch_interpolation, lambda m: (grids(m), 5, PATCHES), interpolation_reference, sums=True),
    entry(
        mm.frame_offsets,
        lambda m: (grids(m), FRAMES),
        lambda grids, _: running_total(h * w for h, w in frames_of(grids)),
    ),
    entry(mm.window_order, lambda m: (grids(m), 2, PATCHES, WINDOWS), windows_reference),
    entry(mm.mrope_positions, mrope_sample, mrope_reference),
]
