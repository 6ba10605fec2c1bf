"""Loads a vision-language model, patches it, and asks it about an image.

    python examples/ask_about_image.py [--model NAME_OR_FOLDER] [--image FILE] [--question TEXT]

It needs transformers and Pillow, and most other models need torchvision. The default is a 500 MB download.
"""

import argparse
from pathlib import Path
from typing import Any

import torch
from PIL import Image, ImageDraw
from transformers import AutoModelForImageTextToText, AutoProcessor, AutoTokenizer, Idefics3Processor
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil
from transformers.utils import is_torchvision_available

from torch_mmops.transformers import patch, report

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"


def red_circle() -> Image.Image:
    image = Image.new("RGB", (512, 512), "white")
    ImageDraw.Draw(image).ellipse((106, 106, 406, 406), "red")
    return image


def load_processor(name: str, model_type: str) -> Any:
    if model_type != "idefics3" or is_torchvision_available():
        return AutoProcessor.from_pretrained(name)
    # AutoProcessor wants torchvision, but this model has an image processor that does without.
    settings, _ = Idefics3Processor.get_processor_dict(name)
    images, tokenizer = Idefics3ImageProcessorPil.from_pretrained(name), AutoTokenizer.from_pretrained(name)
    return Idefics3Processor(images, tokenizer, settings["image_seq_len"], settings["chat_template"])


def load(name: str, device: str) -> tuple[Any, Any]:
    model = AutoModelForImageTextToText.from_pretrained(name, dtype="float32" if device == "cpu" else "auto")
    return model.to(device), load_processor(name, model.config.model_type)


def ask(model: Any, processor: Any, image: Image.Image, question: str, max_new_tokens: int = 60) -> list[int]:
    """Returns the tokens of the answer."""
    chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": question}]}]
    prompt = processor.apply_chat_template(chat, add_generation_prompt=True)
    inputs = processor(text=prompt, images=[image], return_tensors="pt").to(model.device, model.dtype)
    tokens = model.generate(**inputs, max_new_tokens=max_new_tokens, do_sample=False)
    return tokens[0, inputs["input_ids"].shape[1] :].tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default=MODEL, help="a name on the Hugging Face hub, or a folder")
    parser.add_argument("--image", type=Path, help="default: a drawing of a red circle")
    parser.add_argument("--question", default="What is in this image?")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    arguments = parser.parse_args()
    try:
        image = Image.open(arguments.image).convert("RGB") if arguments.image else red_circle()
    except OSError as error:
        parser.error(f"cannot read the image: {error}")

    model, processor = load(arguments.model, arguments.device)
    patch(model)
    print(report(model))
    print(
        processor.decode(ask(model, processor, image, arguments.question), skip_special_tokens=True).strip()
    )


if __name__ == "__main__":
    main()
