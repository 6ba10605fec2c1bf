"""The ways in which processors lay out one image. A model's signature and a trial choose among them."""

import torch
from torch import randn
from torch.nn.functional import pad

from .sizes import IMAGE, PATCH, PATCHES, WIDTH

PIXELS = 3 * PATCH**2  # the values in a patch
TILE = 3, IMAGE, IMAGE


def layouts(height, width):
    """Keyword arguments for an image of `height` by `width` patches, with the pixels first."""
    for family in (packed, padded, tiled, whole):
        for layout in family(height, width):
            yield {name: torch.as_tensor(value) for name, value in layout.items()}


def packed(height, width):
    """The patches of all images follow one another."""
    patches, grid = height * width, {"image_grid_thw": [[1, height, width]]}
    yield {"pixel_values": randn(patches, PIXELS), "image_merge_sizes": [2], **grid}
    for patch in [(2 * PIXELS,), (PIXELS,), (3, PATCH, PATCH)]:
        yield {"pixel_values": randn(patches, *patch), **grid}
    yield {"pixel_values": randn(patches, 2 * PATCH, 2 * PATCH, 3), **grid}
    yield {"pixel_values": randn(patches, PIXELS), "image_grid_hw": [[height, width]]}
    yield {"pixel_values": randn(1, 3, PATCH, PATCHES * PATCH), "target_sizes": [[IMAGE // PATCH] * 2]}


def padded(height, width):
    """Each image is a row of patches."""
    patches = height * width
    mask = [[1] * patches]
    shapes = {"spatial_shapes": [[height, width]], "pixel_attention_mask": mask}
    yield {"pixel_values": randn(1, patches, PIXELS), **shapes}
    in_time = pad(places(IMAGE // PATCH, IMAGE // PATCH), (1, 0))
    yield {"pixel_values": randn(1, PATCHES, PIXELS), **pooling(), "image_position_ids": in_time}
    yield {"pixel_values": randn(1, PATCHES, PIXELS), **pooling()}
    for size in (PIXELS, 4 * PIXELS):
        yield {"pixel_values": torch.rand(1, patches, size), "image_position_ids": places(height, width)}
    flattened = torch.cat([places(height, width).flip(-1) + 1, randn(1, patches, WIDTH)], -1)
    yield {"flattened_patches": flattened, "attention_mask": mask}
    yield {"image_patches": randn(1, PATCHES, PIXELS)}


def tiled(height, width):
    """Each image is a stack of tiles."""
    ratio = {"aspect_ratio_ids": [[1]], "aspect_ratio_mask": [[[1, 0, 0, 0]]]}
    yield {"pixel_values": randn(1, 1, 4, *TILE), **ratio}
    yield {"pixel_values": randn(1, 3, *TILE), "image_sizes": [[height * PATCH, width * PATCH]]}
    yield {"pixel_values": randn(1, 1, *TILE), "pixel_attention_mask": torch.ones(1, 1, IMAGE, IMAGE).bool()}
    yield {"pixel_values": randn(1, 1, *TILE), "pixel_attention_mask": [[True]]}


def whole(height, width):
    """Nothing but its size comes with the image."""
    size = height * PATCH, width * PATCH
    yield {"pixel_values": randn(1, 3, *size), "image_sizes": [size]}
    yield {"pixel_values": randn(1, *TILE), "high_res_pixel_values": randn(1, *TILE)}
    yield {"pixel_values_images": randn(1, *TILE)}
    for shape in [(1, *TILE), (1, 1, *TILE), (height * width // 4, 2, PATCH, PATCH, 3), (1, PATCHES, PIXELS)]:
        yield {"pixel_values": randn(shape)}


def places(height, width):
    """The column and the row of each patch."""
    return torch.cartesian_prod(torch.arange(height), torch.arange(width)).flip(-1)[None]


def pooling():
    """One crop, whose patches are pooled in fours."""
    groups = torch.arange(PATCHES).view(-1, 4)
    return {"image_token_pooling": groups, "image_grids": [[1, len(groups), 0, 0]], "image_num_crops": [1]}


def collate(first, second):
    images = {name: join(first[name], second[name], -1 if "position" in name else 0) for name in first}
    if "target_sizes" in images:  # one strip of patches holds all the images
        images["pixel_values"] = torch.cat([first["pixel_values"], second["pixel_values"]], -1)
    return images


def join(small, large, padding):
    """Concatenates, after padding the other dimensions of `small` to those of `large`."""
    grown = large.new_full((len(small), *large.shape[1:]), padding)
    grown[tuple(map(slice, small.shape))] = small
    return torch.cat([grown, large])
