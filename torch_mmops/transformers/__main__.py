"""Patches a checkpoint, checks it against stock on a small batch, and prints the report and both times."""

import argparse
import statistics
import sys
import time
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

import torch_mmops as mm
from torch_mmops.transformers import patch, report
from torch_mmops.transformers.core.patch import KINDS

QUESTIONS = "What is in this picture? Describe its colours, from left to right.", "And in this one?"
# Of the logits, relative to their norm. In 16 bits, stock itself is a few percent from the exact result.
TOLERANCES = {torch.float32: 1e-3, torch.float16: 0.02, torch.bfloat16: 0.1}


class Run(NamedTuple):
    logits: Tensor  # of the real tokens
    milliseconds: float


def chats(processor: Any) -> Any:
    """Two questions, each about a picture of another size."""
    from PIL import Image

    def picture(width: int, height: int) -> Any:
        bands = Image.linear_gradient("L"), Image.radial_gradient("L"), Image.linear_gradient("L").rotate(90)
        return Image.merge("RGB", bands).resize((width, height))

    images = [picture(256, 192)], [picture(128, 160)]
    if getattr(processor, "chat_template", None):
        turns = [[{"type": "image"}, {"type": "text", "text": question}] for question in QUESTIONS]
        texts = [processor.apply_chat_template([{"role": "user", "content": turn}]) for turn in turns]
    else:
        texts = [getattr(processor, "image_token", "") + question for question in QUESTIONS]
    return processor(text=texts, images=images, padding=True, return_tensors="pt")


def load(checkpoint: str, device: str, dtype: str, **options: Any) -> tuple[Any, Any]:
    """The model and a batch for it."""
    config = transformers.AutoConfig.from_pretrained(checkpoint, **options)
    auto: Any = transformers.AutoModelForImageTextToText
    if type(config) not in auto._model_mapping and auto.__name__ not in getattr(config, "auto_map", {}):
        auto = transformers.AutoModelForCausalLM
    model = auto.from_pretrained(checkpoint, dtype=dtype, **options).to(device)
    processor = transformers.AutoProcessor.from_pretrained(checkpoint, **options)
    if hasattr(processor, "image_processor"):
        return model, chats(processor).to(device, model.dtype)
    processor.pad_token = processor.pad_token or processor.eos_token
    return model, processor(QUESTIONS, padding=True, return_tensors="pt", return_token_type_ids=False).to(
        device
    )


@torch.no_grad()
def run(model: Any, batch: Any, repeats: int) -> Run:
    """The time is the median of `repeats` calls, after a first."""
    seconds = []
    for _ in range(1 + repeats):
        start = time.perf_counter()
        logits = model(**batch, use_cache=False).logits
        mm.check_errors(logits.device)  # it waits for the device
        seconds.append(time.perf_counter() - start)
    return Run(logits[batch["attention_mask"].bool()].float(), 1e3 * statistics.median(seconds[1:]))


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m torch_mmops.transformers", description=__doc__)
    parser.add_argument("checkpoint", help="a name on the Hub, or a folder")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument(
        "--dtype", choices=["float32", "float16", "bfloat16"], help="the checkpoint's on a GPU"
    )
    parser.add_argument("--only", nargs="+", choices=KINDS, metavar="KIND")
    parser.add_argument("--skip", nargs="+", choices=KINDS, metavar="KIND")
    parser.add_argument("--skip-padding", action="store_true")
    parser.add_argument("--repeats", type=int, default=3, help="timed calls of each")
    parser.add_argument("--trust-remote-code", action="store_true")
    given = parser.parse_args(arguments)
    if given.repeats < 1:
        parser.error("--repeats must be at least 1")
    dtype = given.dtype or ("float32" if given.device == "cpu" else "auto")
    try:
        model, batch = load(given.checkpoint, given.device, dtype, trust_remote_code=given.trust_remote_code)
        stock = run(model, batch, given.repeats)
        patch(model, given.only, given.skip, skip_padding=given.skip_padding)
    except (OSError, ValueError) as error:
        sys.exit(f"{given.checkpoint}: {error}")
    ours = run(model, batch, given.repeats)

    distance, tolerance = (ours.logits - stock.logits).norm() / stock.logits.norm(), TOLERANCES[model.dtype]
    print(f"{type(model).__name__} in {model.dtype} on {model.device}\n\n{report(model)}\n")
    times = f"stock {stock.milliseconds:.1f} ms, patched {ours.milliseconds:.1f} ms"
    print(f"A prefill of {len(stock.logits)} tokens: {times}.")
    print(f"The logits differ by {distance:.1e} of their norm, and may by {tolerance:.0e}.")
    if not distance <= tolerance:
        sys.exit("The patched model does not agree with stock. Find the kind with --only, and skip it.")


if __name__ == "__main__":
    main()
