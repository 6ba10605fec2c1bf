"""Cases drawn at random across the families, to find the shapes that the fixed tables miss."""

from benchmarks.case import Case
from benchmarks.sweep import layout, rows
from benchmarks.sweep.draws import Draw

LEAST_SHARE, MEDIAN_SHARE = 60, 93

# The layout ops are few and their shapes are many, so they come round more often.
KINDS = [*[layout.permute] * 4, *[layout.stack, layout.unstack] * 2, *rows.KINDS]


def draw_cases(seed: int, count: int = 152) -> list[Case]:
    cases = []
    for number in range(count):
        name, make = KINDS[number % len(KINDS)](Draw(f"{seed}/{number}"))
        cases.append(Case(name, make, LEAST_SHARE, compiles=False))
    return cases
