"""Writes docs/api.md from the signatures and docstrings of the public functions. It needs no build."""

import ast
import inspect
import re
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).parent.parent
PACKAGE, PAGE = ROOT / "torch_mmops", ROOT / "docs/api.md"
SECTIONS = {
    "transformers": "transformers/__init__.py",
    "Layers": "layers.py",
    "LoRA": "lora.py",
    "Heads": "heads.py",
    "Attention": "attention.py",
    "Decoding": "decoding.py",
    "Padding": "padding.py",
    "Positions": "positions.py",
    "Token routing": "routing.py",
    "Experts": "experts.py",
    "Modalities": "modality.py",
    "Layout": "layout.py",
    "Segments": "segments.py",
    "Indexed writes": "indexing.py",
    "Exporting": "exporting.py",
    "Faults": "faults.py",
}
PREFACE = """# API reference

<!-- Written by tools/write_reference.py from the docstrings. -->

The first section's functions are in `torch_mmops.transformers`, and the rest in `torch_mmops`.
[Rules](rules.md) says what holds for every op, and the [glossary](glossary.md) explains the terms."""
WIDTH = 110


def markdown(docstring: str) -> str:
    """A section such as `Args:` becomes a list."""

    def section(match: re.Match[str]) -> str:
        items = re.sub(r"\n +", " ", inspect.cleandoc("\n" + match[2]))
        title = "" if match[1] == "Args" else f"{match[1]}:\n\n"
        return title + re.sub(r"^(\**\w+): ", r"- `\1`: ", items, flags=re.MULTILINE) + "\n"

    return re.sub(r"^(\w+):\n((?: {4}.*\n?)+)", section, docstring, flags=re.MULTILINE).strip()


def signature(function: ast.FunctionDef) -> str:
    parameters = re.sub(r"(?<=[\w\]])=", " = ", ast.unparse(function.args))
    result = ast.unparse(function.returns)
    if len(line := f"{function.name}({parameters}) -> {result}") <= WIDTH:
        return line
    lines = "".join(f"    {parameter},\n" for parameter in re.split(r", (?=\w+:|\*)", parameters))
    return f"{function.name}(\n{lines}) -> {result}"


def paragraphs() -> Iterator[str]:
    yield PREFACE
    for title, file in SECTIONS.items():
        module = ast.parse((PACKAGE / file).read_text())
        yield from (f"## {title}", ast.get_docstring(module))
        for node in module.body:
            if isinstance(node, ast.FunctionDef | ast.ClassDef) and not node.name.startswith("_"):
                yield f"### {node.name}"
                if isinstance(node, ast.FunctionDef):
                    yield f"```py\n{signature(node)}\n```"
                yield markdown(ast.get_docstring(node))
                if isinstance(node, ast.ClassDef):  # each field is followed by its docstring
                    fields = zip(node.body[1::2], node.body[2::2], strict=True)
                    yield "\n".join(f"- `{field.target.id}`: {text.value.value}" for field, text in fields)


def page() -> str:
    return "\n\n".join(paragraphs()) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
