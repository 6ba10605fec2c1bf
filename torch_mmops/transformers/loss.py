"""A training loss from the labelled rows alone, and without their logits where the head is a plain matrix."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.loss import loss_utils
from transformers.loss.loss_utils import ForCausalLMLoss

import torch_mmops as mm
from torch_mmops.transformers import probe, source, twins
from torch_mmops.transformers.patches import Found, Method, Patch, Unfit, recipe
from torch_mmops.transformers.patching import by_name, own_class
from torch_mmops.transformers.wrappers import is_plain_linear

_HEAD, _WHAT = "lm_head", "a cross-entropy of its head's logits"
_WIDTH = 8  # of a twin's hidden states


@dataclass(frozen=True)
class _Unprojected:
    """Stands in for the logits, which may be scaled and capped. It is no tensor, so any other use fails."""

    hidden_states: Tensor
    scale: float = 1.0
    cap: float | None = None
    """With one, the logits are `cap * tanh(scale * head(hidden_states))`."""

    def __mul__(self, factor: Any) -> "_Unprojected":
        if not isinstance(factor, (int, float)) or factor <= 0:
            return NotImplemented
        if self.cap is None:
            return replace(self, scale=self.scale * factor)
        return replace(self, cap=self.cap * factor)

    def __truediv__(self, divisor: Any) -> "_Unprojected":
        return self * (1 / divisor)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return replace(args[0], cap=1.0) if func is torch.tanh and args[0].cap is None else NotImplemented

    def float(self) -> "_Unprojected":
        return self


class _Labels:
    def __init__(self, labels: Tensor, shifted: Tensor | None, ignored: int) -> None:
        self.given = labels, shifted
        targets = (F.pad(labels[..., 1:], (0, 1), value=ignored) if shifted is None else shifted).flatten()
        self.ignored, self.is_labelled = ignored, targets != ignored
        self.count = int(self.is_labelled.sum())
        self.targets = mm.masked_select_rows(targets, self.is_labelled, self.count)


def _cross_entropy(head: Any, logits: _Unprojected, labels: _Labels, reduction: str) -> Tensor:
    hidden_states, cap = logits.hidden_states.flatten(0, -2), logits.cap
    rows = mm.masked_select_rows(hidden_states, labels.is_labelled.to(hidden_states.device), labels.count)
    if is_plain_linear(head):
        bias, scale = head.bias, logits.scale * (cap or 1)
        if not math.isclose(scale, 1):
            rows, bias = rows * scale, None if bias is None else bias * scale
        targets = labels.targets.to(rows.device)
        return mm.linear_cross_entropy(rows, head.weight, targets, bias, reduction, labels.ignored, cap)
    scores = head(rows[None])[0].float()
    scores = scores if logits.scale == 1 else scores * logits.scale
    scores, targets = scores if cap is None else cap * scores.tanh(), labels.targets.to(scores.device)
    return F.cross_entropy(scores, targets, reduction=reduction, ignore_index=labels.ignored)


def _loss(
    head: Any,
    counted: _Labels,
    /,
    logits: _Unprojected,
    labels: Tensor,
    vocab_size: int,
    num_items_in_batch: Any = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **kwargs: Any,
) -> Tensor:
    if (
        counted.given[0] is not labels
        or counted.given[1] is not shift_labels
        or counted.ignored != ignore_index
    ):
        counted = _Labels(labels, shift_labels, ignore_index)
    if num_items_in_batch is None:
        return _cross_entropy(head, logits, counted, "mean")
    loss = _cross_entropy(head, logits, counted, "sum")
    return loss / (
        num_items_in_batch.to(loss.device) if isinstance(num_items_in_batch, Tensor) else num_items_in_batch
    )


class _Seen:
    """A model as its own `forward` sees it during one call: with some attributes of ours."""

    def __init__(self, model: Any, /, **attributes: Any) -> None:
        vars(self).update(attributes, _mmops_model=model)

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # for `super()`
        return type(self._mmops_model)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._mmops_model, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._mmops_model, name, value)


def _parts_of_the_loss() -> list[source.Link]:
    """What `ForCausalLMLoss` calls, and other tools replace."""
    places = (loss_utils, "fixed_cross_entropy"), (F, "cross_entropy")
    return [(holder, name, getattr(holder, name, None)) for holder, name in places]


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _has_stocks_loss(model: Any) -> bool:
    parts = _parts_of_the_loss()
    return model.loss_function is ForCausalLMLoss and all(source.is_trusted(part) for *_, part in parts)


@torch.compiler.disable  # type: ignore[untyped-decorator]  # Dynamo cannot make a `_Seen`
def _without_logits(model: Any, inner: str | None, kwargs: dict[str, Any]) -> _Seen:
    if inner:  # it has the head, and given the labels it returns their loss where the logits would be
        call = partial(getattr(model, inner), labels=kwargs["labels"])
        return _Seen(model, **{inner: call}, loss_function=lambda logits, *args, **kwargs: logits)
    # Now, while the device has nothing to finish.
    counted = _Labels(kwargs["labels"], kwargs.get("shift_labels"), kwargs.get("ignore_index", -100))
    return _Seen(model, lm_head=_Unprojected, loss_function=partial(_loss, model.lm_head, counted))


def _forward(inner: str | None, stock: Method, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not model.training:
        return stock(model, *args, **kwargs)
    kwargs = by_name(model, args, kwargs)
    kept = kwargs.get("logits_to_keep")
    if kwargs.get("labels") is None or isinstance(kept, Tensor) or kept or not _has_stocks_loss(model):
        return stock(model, **kwargs)
    outputs = stock(_without_logits(model, inner, kwargs), **kwargs | {"return_dict": True})
    outputs = type(outputs)(**{name: value for name, value in outputs.items() if name != "logits"})
    return_dict = kwargs.get("return_dict")
    return (
        outputs if (model.config.return_dict if return_dict is None else return_dict) else outputs.to_tuple()
    )


@recipe
def without_logits(inner: str | None) -> Patch:
    """`inner` names the part that has the head, if the model itself has none."""
    return Patch(("skip_logits",), {"forward": partial(_forward, inner)}, knows=("forward",))


class _Body(twins.Bend):
    """Stands in for all that comes before the head."""

    def __init__(self, holder: list[Tensor]) -> None:
        """`holder` has the hidden states of the trial that runs."""
        super().__init__()
        self.holder = holder

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return _Output(self.holder[0])


class _Output(tuple[Tensor]):
    def __new__(cls, hidden_states: Tensor) -> "_Output":
        return super().__new__(cls, (hidden_states,))

    def __getattr__(self, name: str) -> Tensor | None:
        return self[0] if name == "last_hidden_state" else None


def _twin(model: Any, inner: str | None, holder: list[Tensor]) -> Any:
    twin = twins.twin(model, lambda part: _Body(holder))
    configs = [twin.config, *(getattr(twin.config, name, None) for name in twin.config.sub_configs)]
    for sized in filter(None, (twin, *configs)):
        if "vocab_size" in vars(sized):
            sized.vocab_size = twins.TOKENS
    if inner:
        twin._modules[inner] = _twin(getattr(model, inner), None, holder)
    else:
        twin._modules[_HEAD] = twins.twin(nn.Linear(_WIDTH, twins.TOKENS, device="meta"))
    return twin.train()


@probe.proof(is_deep=False)
def _prove(model: nn.Module, inner: str | None) -> Patch:
    holder = [x := 8 * twins.draw(2, 3, _WIDTH)]
    twin, labels = _twin(model, inner, holder), torch.tensor([[1, -100, 5], [7, 30, 2]])
    given = {"inputs_embeds": x, "position_ids": labels, "labels": labels}

    def loss(x: Tensor, /, **kwargs: Any) -> Tensor:
        holder[0] = x
        return twin(**given, **kwargs).loss

    trials = [
        partial(probe.observe, partial(loss, **kwargs), x) for kwargs in ({}, {"num_items_in_batch": 7})
    ]
    trials[0]()  # a failure here is not ours
    try:
        with probe.patched([(getattr(twin, inner), without_logits(None))] if inner else []):
            return probe.choose(_WHAT, twin, [without_logits(inner)], trials)
    except (TypeError, AttributeError, IndexError):
        raise Unfit("it does more to its logits than scale and cap them") from None


def recognise(module: nn.Module) -> Found:
    own = own_class(module)
    if not isinstance(module, PreTrainedModel) or "labels" not in source.method_parameters(own):
        return
    inner = next((name for name, part in module.named_children() if _HEAD in part._modules), None)
    if _HEAD in module._modules:
        inner = None
    elif inner is None:
        return
    if "loss_function" not in source.reach(own).names or module.loss_function is not ForCausalLMLoss:
        source.check_authors(own, source.reach(own).links)
        raise Unfit("it has a loss function of its own")
    source.check_authors(own, _parts_of_the_loss())
    yield module, _prove(module, inner)
