"""Every op, with samples and a plain-PyTorch reference. The generic tests run over this table.

To add an op, add an `Entry` to its family's file.
"""

import pytest

from op_table import indexing, layout, modality, routing, segments

ENTRIES = [*routing.ENTRIES, *modality.ENTRIES, *layout.ENTRIES, *segments.ENTRIES, *indexing.ENTRIES]

each_entry = pytest.mark.parametrize("entry", ENTRIES, ids=str)
each_differentiable = pytest.mark.parametrize("entry", [e for e in ENTRIES if e.differentiable], ids=str)
