"""A training loss from the labelled rows alone, and without their logits where the head is a plain matrix."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor
from transformers.loss.loss_utils import ForCausalLMLoss

import torch_mmops as mm
from torch_mmops.transformers.patches import Method, Patch
from torch_mmops.transformers.patching import by_name
from torch_mmops.transformers.wrappers import is_plain_linear


class _Unprojected:
    """Stands in for the logits. It is no tensor, so a `forward` that used them otherwise would fail."""

    def __init__(self, hidden_states: Tensor) -> None:
        self.hidden_states = hidden_states


class _WithoutLogits:
    """The model as its own `forward` sees it during one call: with our head and our loss."""

    lm_head = _Unprojected

    def __init__(self, model: Any, labels: Tensor, kwargs: dict[str, Any]) -> None:
        self._model, self._ignored = model, kwargs.get("ignore_index", -100)
        shifted = kwargs.get("shift_labels")
        self._targets = (
            F.pad(labels[..., 1:], (0, 1), value=self._ignored) if shifted is None else shifted
        ).flatten()
        self._is_labelled = self._targets != self._ignored
        self._count = int(self._is_labelled.sum())  # now, while the device has nothing to finish

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def loss_function(self, logits: _Unprojected, num_items_in_batch: Any = None, **kwargs: Any) -> Tensor:
        hidden_states, head = logits.hidden_states.flatten(0, -2), self._model.lm_head
        rows = mm.masked_select_rows(hidden_states, self._is_labelled.to(hidden_states.device), self._count)
        targets = mm.masked_select_rows(self._targets, self._is_labelled, self._count)
        reduction = "mean" if num_items_in_batch is None else "sum"
        if is_plain_linear(head):
            loss = mm.linear_cross_entropy(
                rows, head.weight, targets.to(rows.device), head.bias, reduction, self._ignored
            )
        else:
            scores = head(rows[None])[0].float()
            loss = F.cross_entropy(
                scores, targets.to(scores.device), reduction=reduction, ignore_index=self._ignored
            )
        if isinstance(num_items_in_batch, Tensor):
            num_items_in_batch = num_items_in_batch.to(loss.device)
        return loss if num_items_in_batch is None else loss / num_items_in_batch


def _refusal(model: Any) -> str | None:
    return None if model.loss_function is ForCausalLMLoss else "it has a loss function of its own"


def _forward(stock: Method, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not model.training:
        return stock(model, *args, **kwargs)
    kwargs = by_name(model, args, kwargs)
    kept = kwargs.get("logits_to_keep", 0)
    if kwargs.get("labels") is None or isinstance(kept, Tensor) or kept != 0 or _refusal(model):
        return stock(model, **kwargs)
    outputs = stock(_WithoutLogits(model, kwargs["labels"], kwargs), **kwargs | {"return_dict": True})
    outputs = type(outputs)(**{name: value for name, value in outputs.items() if name != "logits"})
    return_dict = kwargs.get("return_dict")
    return (
        outputs if (model.config.return_dict if return_dict is None else return_dict) else outputs.to_tuple()
    )


WITHOUT_LOGITS = Patch(
    "without logits",
    ("skip_logits",),
    wraps={"forward": _forward},
    forward_uses=("lm_head", "loss_function"),
    refusal=_refusal,
)
