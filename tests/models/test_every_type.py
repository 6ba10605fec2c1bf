"""Every image-text-to-text type of the installed transformers, and some language models, against stock."""

import traceback

import pytest
import transformers

import every_type
from every_type import survey
from every_type.census import census

OLDEST, NEWEST = "5.17.0", "5.27.1"  # as pyproject.toml and the Makefile pin them
COUNTS = {
    "types": {OLDEST: 85, NEWEST: 106},
    "patched": {OLDEST: 85, NEWEST: 106},
    "no stock layer": {OLDEST: 76, NEWEST: 93},
    "merged": {OLDEST: 72, NEWEST: 88},
    "skip_padding": {OLDEST: 62, NEWEST: 72},
    "skip_logits": {OLDEST: 70, NEWEST: 85},
}
WITHOUT_IMAGES = {"evolla", "mistral4"}  # one reads proteins, and the other only text
LAYERS = {"merge", "norm", "rotary", "mlp", "skip_logits"}
GRIDS = LAYERS | {"vision", "positions"}
FAMILIES = {
    "qwen3_5": GRIDS | {"skip_padding"},
    "qwen3_5_moe": GRIDS | {"experts", "skip_padding"},
    "glm4v": GRIDS | {"skip_padding"},
    "glm4v_moe": GRIDS | {"experts", "skip_padding"},
    "gemma4": LAYERS | {"skip_padding"},
    "qwen2_5_omni_thinker": GRIDS | {"skip_padding"},
    "qwen3_omni_moe_thinker": GRIDS - {"mlp"} | {"experts", "skip_padding"},
    "llava_onevision": LAYERS | {"positions", "skip_padding"},
    "mistral3": GRIDS | {"skip_padding"},
    "llama4": LAYERS | {"experts", "skip_padding"},
    "paligemma": LAYERS | {"vision", "skip_padding"},
    "gemma3": LAYERS | {"vision", "skip_padding"},
}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_every_type_agrees_with_stock(device):
    rows, failures = {}, []
    for model_type in every_type.TYPES:
        try:
            rows[model_type] = survey.compare(model_type, device)
        except Exception:
            failures.append(f"{model_type}: {traceback.format_exc()}")
    assert not failures, "\n".join(failures)

    patched = [row for row in rows.values() if row]
    assert {name for name, row in rows.items() if row and not row.has_image} == WITHOUT_IMAGES
    counts = {
        "types": len(rows),
        "patched": len(patched),
        "no stock layer": sum(row.has_no_stock_layer for row in patched),
        "merged": sum(row.is_merged for row in patched),
        "skip_padding": sum(row.cells["skip_padding"] == "yes" for row in patched),
        "skip_logits": sum(row.cells["skip_logits"] == "yes" for row in patched),
    }
    assert counts == {name: by_release.get(transformers.__version__) for name, by_release in COUNTS.items()}
    for model_type, kinds in FAMILIES.items():
        cells = rows[model_type].cells
        assert {kind for kind in cells if cells[kind] in ("yes", "part")} >= kinds, model_type
        assert rows[model_type].has_image and rows[model_type].is_merged, model_type

    if device == "cpu" and transformers.__version__ == OLDEST:
        assert survey.TABLE.search(survey.PAGE.read_text())[0] == survey.table(rows), "run `make docs`"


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
        ("gemma2", {"mlp": "yes", "skip_logits": "yes"}),  # it caps its logits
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
