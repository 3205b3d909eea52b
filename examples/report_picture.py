"""Makes docs/report.png: the page of a real failing `assert_models_close`, in a headless Chromium.

The port of SmolLM2-135M has one planted bug: one layer has a sliding window that it should not have.
"""

import io
import shutil
from functools import partial
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from playwright.sync_api import sync_playwright
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import logitcheck as lc

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAYER, WINDOW = 23, 40
TEXT = (
    "The lighthouse at Skerrow Point was kept by Agnes Thorne, who had come to the island with a grey cat "
    "called Admiral. Every evening she climbed the stairs, trimmed the wick and wound the clockwork that "
    "turned the lens. Storms came and went, and the supply boat called only twice a year. When the "
    "inspector landed at last, he asked for the keeper of Skerrow Point, and the fishermen told him to "
    "look for Agnes Thorne, or else for the grey cat called Admiral, who always knew where she was."
)


def with_window(module: nn.Module, arguments: Any, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    mask = options["attention_mask"]
    too_far = torch.ones_like(mask, dtype=torch.bool).tril(mask.shape[-1] - mask.shape[-2] - WINDOW)
    return arguments, options | {"attention_mask": mask.masked_fill(too_far, torch.finfo(mask.dtype).min)}


def failing_result() -> lc.ModelResult:
    """`assert_models_close` raises this result's text, and `pytest --logitcheck-html` writes its page."""
    load = partial(AutoModelForCausalLM.from_pretrained, NAME, dtype=torch.float32)
    port, reference = load(attn_implementation="eager"), load()
    port.model.layers[LAYER].self_attn.register_forward_pre_hook(with_window, with_kwargs=True)
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    return lc.check_model(port, reference, tokenizer=tokenizer, inputs=TEXT, probes="inputs")


def save_picture(html: str, path: Path) -> None:
    """From the top of the page to the end of the text."""
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1060, "height": 1600}, device_scale_factor=1.5)
        page.set_content(html)
        bottom = page.locator(".passages").evaluate("section => section.getBoundingClientRect().bottom")
        picture = page.screenshot(clip={"x": 0, "y": 0, "width": 1060, "height": bottom + 9})
    Image.open(io.BytesIO(picture)).quantize(dither=Image.Dither.NONE).save(path, optimize=True)


if __name__ == "__main__":
    result = failing_result()
    print(result)
    save_picture(result.to_html(), Path(__file__).parents[1] / "docs" / "report.png")
