"""Runs the attention of a tower of fixed resolution, such as SigLIP, as `varlen_attention`.

torch's own call plans its kernel anew for each number of images, and ours does not.
"""

from torch import nn
from transformers import PreTrainedModel

from torch_mmops.transformers.core import modules, source
from torch_mmops.transformers.core.patch import Found
from torch_mmops.transformers.sequences import attention, structure

KIND = "vision"


def recognise(module: nn.Module) -> Found:
    """No probe is needed: the patch only stands in for transformers' "sdpa", on calls that have no mask."""
    parameters = source.method_parameters(modules.own_class(module))
    is_tower = (
        isinstance(module, PreTrainedModel) and "pixel_values" in parameters and "input_ids" not in parameters
    )
    if is_tower and not structure.holds_decoder(module):
        for part in filter(attention.is_attention, module.modules()):
            takes_offsets = "cu_seqlens" in source.method_parameters(modules.own_class(part))
            if getattr(part, "is_causal", True) is False and not takes_offsets:
                yield part, attention.over_sequences(KIND)
