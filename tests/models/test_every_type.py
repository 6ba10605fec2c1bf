"""Every image-text-to-text type of the installed transformers, and some language models, against stock."""

import traceback

import pytest
import transformers

import every_type
from every_type import survey
from every_type.census import census

LAYERS = {"merge", "norm", "rotary", "mlp", "skip_logits"}
GRIDS = LAYERS | {"vision", "positions"}
FAMILIES = {
    "qwen3_5": GRIDS,
    "qwen3_5_moe": GRIDS | {"experts"},
    "glm4v": GRIDS | {"skip_padding"},
    "glm4v_moe": GRIDS | {"experts", "skip_padding"},
    "gemma4": LAYERS,
    "qwen2_5_omni_thinker": GRIDS | {"skip_padding"},
    "qwen3_omni_moe_thinker": GRIDS - {"mlp"} | {"experts", "skip_padding"},
    "llava_onevision": LAYERS | {"positions", "skip_padding"},
    "mistral3": GRIDS | {"skip_padding"},
    "llama4": LAYERS | {"experts"},
    "paligemma": LAYERS,
}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_every_type_agrees_with_stock(device):
    rows, failures = {}, []
    for model_type in every_type.TYPES:
        try:
            rows[model_type] = survey.compare(model_type, device)
        except every_type.Unbuildable:  # the counts below allow for a few
            continue
        except Exception:
            failures.append(f"{model_type}: {traceback.format_exc()}")
    assert not failures, "\n".join(failures)

    patched = [row for row in rows.values() if row]
    assert sum(row.has_image for row in patched) >= 75
    assert sum(row.has_no_stock_layer for row in patched) >= 60
    assert sum(row.is_merged for row in patched) >= 60
    for model_type, kinds in FAMILIES.items():
        cells = rows[model_type].cells
        assert {kind for kind in cells if cells[kind] in ("yes", "part")} >= kinds, model_type
        assert rows[model_type].has_image and rows[model_type].is_merged, model_type

    written = survey.TABLE.search(survey.PAGE.read_text())[0]
    if device == "cpu" and f"transformers {transformers.__version__}," in written:
        assert written == survey.table(rows), "run `make docs`"


@pytest.mark.parametrize("model_type", ["llava", "llama4", "gemma3"])
def test_the_census_finds_stocks_layers_and_its_sync(model_type):
    assert census(*every_type.build(model_type)) == ({"norm", "rotary", "gate"}, False)


@pytest.mark.parametrize(
    ("model_type", "expected"),
    [
        (
            "llama",
            {"norm": "yes", "rotary": "yes", "mlp": "yes", "skip_padding": "yes", "skip_logits": "yes"},
        ),
        ("gemma2", {"mlp": "yes", "skip_padding": "no", "skip_logits": "yes"}),  # it caps its logits
        ("granite", {"skip_logits": "yes"}),  # it scales them
        ("gpt_oss", {"rotary": "yes", "experts": "yes", "skip_padding": "no"}),
        ("deepseek_v3", {"rotary": "yes", "experts": "yes", "skip_padding": "yes"}),
        ("gpt_neox", {"skip_padding": "yes"}),  # its cache has another name
        ("deepseek_v4", {"rotary": "no", "mlp": "no"}),  # it turns its last channels, and clamps
        ("nanochat", {"norm": "yes", "rotary": "no"}),  # it turns the other way
    ],
)
def test_language_models(model_type, expected, device):
    assert survey.compare(model_type, device).cells.items() >= expected.items()
