"""What a model runs, told from its ops alone and not from anything that the patch says."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

MERGES = {"masked_scatter_rows", "combine"}
SYNCS = {"_local_scalar_dense", "nonzero", "masked_select", "masked_scatter"}
# An op, the tag that one of its inputs must have, and the tag of its result.
TAGS = [
    ("sub", None, "centred"),
    ("pow", None, "squared"),
    ("pow", "centred", None),
    ("neg", None, "negated"),
    ("mul", None, "product"),
    ("sub", "product", "negated"),
    ("silu", None, "activated"),
    ("gelu", None, "activated"),
    ("tanh", "product", "tanh"),  # GELU, spelled out
    ("add", "tanh", "1 + tanh"),
    ("mul", "1 + tanh", "activated"),
    ("clamp", None, "clamped"),
    ("clamp", "activated", "activated"),
    ("mul", "clamped", "clamped"),
    ("sigmoid", "clamped", "activated"),
]
SIGNS = {
    ("mean", "squared"): "norm",
    ("cat", "negated"): "rotary",
    ("stack", "negated"): "rotary",
    ("view_as_complex", None): "rotary",
    ("mul", "activated"): "gate",
}


class Census(TorchDispatchMode):
    def __init__(self, ids):
        super().__init__()
        self.tags, self.from_ids = WeakIdKeyDictionary(), WeakIdKeyDictionary({ids: True})
        self.depth, self.has_decoded, self.has_synced = 0, False, False
        self.stock_layers, self.is_merged = set(), False

    def enter(self, *_):
        self.depth, self.has_decoded = self.depth + 1, True

    def leave(self, *_):
        self.depth -= 1

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        out, name = op(*args, **(kwargs or {})), op.overloadpacket.__name__
        inputs = [leaf for leaf in tree_leaves(args) if torch.is_tensor(leaf)]
        tags = {None, *map(self.tags.get, inputs)}
        if self.depth and (name != "mul" or len(inputs) == 2):
            self.stock_layers |= {SIGNS[name, tag] for tag in tags if (name, tag) in SIGNS}
        for tag in (tag for op_name, needed, tag in TAGS if op_name == name and needed in tags):
            self.tags[out] = tag

        masks = [tensor for tensor in inputs if tensor in self.from_ids]
        if masks and torch.is_tensor(out) and not out.is_floating_point():
            self.from_ids[out] = True
        if masks and (name in SYNCS or (name == "index" and masks[-1].dtype == torch.bool)):
            self.has_synced = True
        if name in MERGES and not self.is_merged:
            self.is_merged = not self.has_synced and not self.depth
        return out


@torch.no_grad()
def census(model, batch):
    """Returns the kinds of layer that the language model runs as stock does, and whether the features are
    merged by our op before anything that depends on the ids has been read on the host."""
    taken = Census(batch.get("input_ids", torch.empty(0)))
    decoder = model.get_decoder()
    if decoder in (model, model.base_model):  # it has the merge in it too
        decoder = next(
            (m for name, m in decoder.named_modules() if name.endswith(("language_model", "text_model"))),
            decoder,
        )
    layers = [part for m in decoder.modules() if isinstance(m, torch.nn.ModuleList) for part in m]
    layers += [m for name, m in decoder.named_children() if "norm" in name]
    hooks = [layer.register_forward_pre_hook(taken.enter) for layer in layers]
    hooks += [layer.register_forward_hook(taken.leave) for layer in layers]
    with taken:
        model(**batch)
    for hook in hooks:
        hook.remove()
    assert taken.has_decoded
    return taken.stock_layers, taken.is_merged
