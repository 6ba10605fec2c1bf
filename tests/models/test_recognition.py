"""Classes that transformers does not have: those that compute what our ops do are patched, and no others."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch_mmops as mm
from torch_mmops.transformers import patch, register, registry, report, unpatch

from helpers import OpNames
from tiny_models import with_gradients

WIDTH = 16


class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.gamma, self.tiny, self.limit = nn.Parameter(torch.randn(WIDTH)), 1e-5, None

    def forward(self, x):
        out = x / (x.float().pow(2).mean(-1, keepdim=True) + self.tiny).sqrt() * self.gamma
        return (out if self.limit is None else out.clamp(max=self.limit)).to(x.dtype)


class CentredNorm(Norm):
    def forward(self, x):
        return super().forward(x - x.mean(-1, keepdim=True))


class NormWithEpsOutside(Norm):
    def forward(self, x):
        return (x / (x.float().pow(2).mean(-1, keepdim=True).sqrt() + self.tiny) * self.gamma).to(x.dtype)


class DetachedNorm(Norm):
    def forward(self, x):
        return (x * (x.float().pow(2).mean(-1, keepdim=True) + self.tiny).rsqrt().detach() * self.gamma).to(
            x.dtype
        )


class NormOfChannels(Norm):
    def forward(self, x):
        return (x * (x.float().pow(2).mean(1, keepdim=True) + self.tiny).rsqrt() * self.gamma).to(x.dtype)


class NormOfImages(Norm):
    def forward(self, x):
        return (x * (x.float().pow(2).mean(3, keepdim=True) + self.tiny).rsqrt() * self.gamma).to(x.dtype)


class NormOfShortRows(Norm):
    def forward(self, x):
        return super().forward(x) if x.shape[1] < 4096 else x


class NoisyNorm(Norm):
    def forward(self, x):
        return F.dropout(super().forward(x), 1e-9, self.training)


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = nn.Linear(WIDTH, 24), nn.Linear(24, WIDTH), nn.Linear(WIDTH, 24)

    def forward(self, x):
        return self.b(self.a(x) * F.gelu(self.c(x), approximate="tanh"))


class FusedMlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.both, self.out = nn.Linear(WIDTH, 48), nn.Linear(24, WIDTH)
        self.act, self.drop = nn.GELU(), nn.Dropout(0.5)

    def forward(self, x):
        gate, up = self.both(x).chunk(2, -1)
        return self.drop(self.out(self.act(gate) * up))


class ClampedMlp(Mlp):
    def forward(self, x):
        return self.b(self.a(x) * F.silu(self.c(x).clamp(max=1e6)))


class ResidualMlp(Mlp):
    def forward(self, x):
        return super().forward(x) + 1e-3 * x


class SwappedMlp(FusedMlp):
    def forward(self, x):
        up, gate = self.both(x).chunk(2, -1)
        return self.drop(self.out(self.act(gate) * up))


class MlpWithBias(Mlp):
    def forward(self, x):
        return super().forward(x), None


class MlpThatKeeps(Mlp):
    def forward(self, x):
        self.last = super().forward(x)
        return self.last


class MlpThatLooks(Mlp):
    def forward(self, x):
        return super().forward(x) * getattr(self.b, "scale", 1.0)


class MlpWithOptions(Mlp):
    def __init__(self):
        super().__init__()
        self.options = {"scale": 1.0}

    def forward(self, x):
        return super().forward(x) * self.options["scale"]


class MlpForTraining(Mlp):
    def forward(self, x):
        return super().forward(x) if torch.is_grad_enabled() else x


class MlpPastAutocast(Mlp):
    def forward(self, x):
        return super().forward(x).to(x.dtype)


SCALE = 1.0


class ScaledMlp(Mlp):
    def forward(self, x):
        return super().forward(x) * SCALE


def spin(x, cos, sin):
    a, b = x.chunk(2, -1)
    return x * cos + torch.cat([-b, a], -1) * sin


def spin_back(x, cos, sin):
    a, b = x.chunk(2, -1)
    return x * cos + torch.cat([b, -a], -1) * sin


def spin_some(x, cos, sin):
    a, b = x[..., :128].chunk(2, -1)
    return torch.cat(
        [x[..., :128] * cos[..., :128] + torch.cat([-b, a], -1) * sin[..., :128], x[..., 128:]], -1
    )


class Turns(nn.Module):
    def forward(self, x):
        return spin(x, x[0].cos(), x[0].sin())


class TurnsBack(nn.Module):
    def forward(self, x):
        return spin_back(x, x[0].cos(), x[0].sin())


class TurnsSome(nn.Module):
    def forward(self, x):
        return spin_some(x, x[0].cos(), x[0].sin())


class Merges(nn.Module):
    def forward(self, x):
        return x.masked_scatter(x[..., :1] > 0, 2 * x)


class MergesElements(nn.Module):
    def forward(self, x):
        return x.masked_scatter(x > 0, 2 * x)


def step(module, device="cpu"):
    torch.manual_seed(1)
    x = nn.Parameter(torch.randn(3, 5, WIDTH, device=device))
    with OpNames() as seen:
        out = module(x)
    results = with_gradients(nn.ParameterList([x, *module.parameters()]), out, out.sin().sum())
    return results, {name for name in seen.names if name.startswith("mmops::")}


def assert_patched(stock, patched, op, device="cpu"):
    (ours, ops), (expected, _) = step(patched, device), step(stock, device)
    torch.testing.assert_close(ours, expected, rtol=1e-4, atol=1e-5)
    assert f"mmops::{op}" in ops if op else not ops


@pytest.mark.parametrize(
    ("cls", "op"),
    [
        (Norm, "rms_norm"),
        (Mlp, "gated_activation"),
        (FusedMlp, "gated_activation"),
        (Turns, "rotary"),
        (Merges, "combine"),
        (MergesElements, None),
    ],
)
def test_the_names_do_not_matter(cls, op, device):
    stock = cls().to(device)
    patched = copy.deepcopy(stock)
    assert patch(patched) == [""]
    assert_patched(stock, pickle.loads(pickle.dumps(patched)), op, device)


@pytest.mark.parametrize(
    ("cls", "kind", "reason"),
    [
        (CentredNorm, "norm", "it uses sub, which an RMSNorm does not"),
        (NormWithEpsOutside, "norm", "its results are not those of an RMSNorm"),
        (DetachedNorm, "norm", "its results are not those of an RMSNorm"),
        (NormOfChannels, "norm", "its results are not those of an RMSNorm"),
        (NormOfShortRows, "norm", "it branches on x.shape[1] < 4096"),
        (NoisyNorm, "norm", "which an RMSNorm does not"),
        (ClampedMlp, "mlp", "it uses clamp, which a gated MLP does not"),
        (ResidualMlp, "mlp", "its results are not those of a gated MLP"),
        (SwappedMlp, "mlp", "its results are not those of a gated MLP"),
        (NormOfImages, "norm", "a small copy of it does not run on the CPU, so it cannot be probed"),
        (MlpWithBias, "mlp", "its results are not those of a gated MLP"),
        (MlpThatKeeps, "mlp", "its forward changes an object"),
        (MlpThatLooks, "mlp", "it uses getattr"),
        (MlpWithOptions, "mlp", "it reads options, which may change unseen"),
        (MlpForTraining, "mlp", "it branches on torch.is_grad_enabled()"),
        (MlpPastAutocast, "mlp", "its results are not those of a gated MLP"),
        (TurnsBack, "rotary", "the results of its spin_back are not those of a rotary embedding"),
        (TurnsSome, "rotary", "the results of its spin_some are not those of a rotary embedding"),
    ],
)
def test_a_near_miss_is_left_with_the_reason(cls, kind, reason):
    model = nn.Sequential(cls(), Norm())
    assert patch(model) == ["1"]
    assert type(model[0]) is cls
    assert reason in report(model).left[kind]["0"] and reason in str(report(model))


def test_a_setting_counts_whenever_it_is_made():
    before, after = Norm(), Norm()
    before.limit = 0.5
    assert patch(nn.Sequential(before, after)) == ["1"]
    after.tiny = 0.5
    unpatch(stock := copy.deepcopy(after))
    assert_patched(stock, after, "rms_norm")
    stock.limit = after.limit = 0.5
    assert_patched(stock, after, None)


def test_a_helper_that_is_replaced_later_wins_in_a_copy_too(monkeypatch):
    patch(patched := Turns())
    monkeypatch.setitem(globals(), "spin", spin_back)
    for module in patched, copy.deepcopy(patched):
        assert_patched(TurnsBack(), module, None)


def test_a_constant_that_is_changed_later_wins(monkeypatch):
    stock = ScaledMlp()
    patch(patched := copy.deepcopy(stock))
    assert_patched(stock, patched, "gated_activation")
    monkeypatch.setitem(globals(), "SCALE", 2.0)
    assert_patched(stock, patched, None)


def test_code_without_source():
    scope = {"Norm": Norm, "Merges": Merges}
    exec(
        "class Plain(Norm):\n def forward(s, x): return (x * (x.float().pow(2).mean(-1, True) + s.tiny).rsqrt() * s.gamma).to(x.dtype)",
        scope,
    )
    exec("class Hidden(Merges):\n def forward(s, x): return x.masked_scatter(x[..., :1] > 0, x)", scope)
    model = nn.Sequential(scope["Plain"](), scope["Hidden"]())
    assert patch(model) == ["0"]
    assert report(model).left["merge"] == {"1": "the source of its forward is not available"}


def test_the_report_follows_what_is_asked_for():
    model = nn.Sequential(Norm(), Norm(), CentredNorm(), Mlp())
    patch(model, skip=["mlp"])
    lines = str(report(model)).splitlines()
    assert lines[0] == "kind          patched  left  why"
    assert "norm                2     1  2: it uses sub, which an RMSNorm does not" in lines
    assert "mlp                 0     1  3: it fits, but was not asked for" in lines
    unpatch(model)
    assert "0 and 1 like it: it fits, but was not asked for" in str(report(model))


@pytest.fixture
def no_entries(monkeypatch):
    monkeypatch.setattr(registry, "ENTRIES", {})


def centred(norm, x):
    return mm.rms_norm(x - x.mean(-1, keepdim=True), norm.gamma, norm.tiny)


def example(norm):
    return (torch.randn(2, len(norm.gamma)),)


@pytest.mark.parametrize("given", [example, None])
def test_a_registered_forward_runs(given, no_entries, device):
    register(CentredNorm, "norm", centred, given)
    stock = CentredNorm().to(device)
    patched = copy.deepcopy(stock)
    assert patch(patched, skip=["norm"]) == []
    assert patch(patched) == report(patched).patched["norm"] == [""]
    assert_patched(stock, pickle.loads(pickle.dumps(patched)), "rms_norm", device)


@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        (centred, "its results are not those of the forward that was registered for it"),
        (None, "it is registered to be left"),
    ],
)
def test_a_registered_class_may_be_left(forward, reason, no_entries):
    register(Norm, "norm", forward, example)
    assert patch(norm := Norm()) == []
    assert report(norm).left["norm"] == {"": reason}


def test_register_checks_its_arguments():
    with pytest.raises(TypeError, match=r"expected a subclass of nn\.Module, but got Norm"):
        register(Norm(), "norm", centred)
    with pytest.raises(TypeError, match="expected forward to be a function or None, but got 'norm'"):
        register(Norm, centred, "norm")
    with pytest.raises(ValueError, match="unknown kind 'norms'"):
        register(Norm, "norms", centred)
