"""Whether float32 products are rounded, as under TF32. It is measured, since many switches decide it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import nn

_SIDE = 64
PROBING_VALUE = 1 + 2**-9 + 2**-12  # bfloat16 keeps its first term, and TF32 the first two
_SWITCHES = ("cuda.matmul", "cudnn.conv", "cudnn.rnn", "mkldnn.matmul", "mkldnn.conv")


def product_dtype(model: nn.Module, device: torch.device) -> torch.dtype | None:
    """The dtype with as many digits as the model's products keep of a float32; None if they keep all."""
    with torch.autocast(device.type, enabled=False), torch.no_grad():
        values = torch.full((_SIDE, _SIDE), PROBING_VALUE, dtype=torch.float32, device=device)
        identity = torch.eye(_SIDE, dtype=torch.float32, device=device)
        products = [values @ identity, nn.functional.linear(values, identity)]
        if any(isinstance(module, nn.modules.conv._ConvNd) for module in model.modules()):
            products.append(nn.functional.conv2d(values.view(1, -1, 8, 8), identity[..., None, None]))
        return kept_digits(min(float(product.min()) for product in products))


def kept_digits(product: float) -> torch.dtype | None:
    """From what a product with 1 makes of `PROBING_VALUE`."""
    return None if product == PROBING_VALUE else torch.bfloat16 if product == 1 else torch.float16


@contextmanager
def exact_products() -> Iterator[None]:
    with ExitStack() as undo:
        switches: list[Any] = [_switch(name) for name in _SWITCHES]
        switches = [one for one in switches if hasattr(one, "fp32_precision")]
        for switch in switches:
            undo.callback(setattr, switch, "fp32_precision", switch.fp32_precision)
        # Torch refuses to read one of its older switches if only the newer one was set.
        with suppress(RuntimeError):
            undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("highest")
        with suppress(RuntimeError):
            undo.callback(setattr, torch.backends.cudnn, "allow_tf32", torch.backends.cudnn.allow_tf32)
            torch.backends.cudnn.allow_tf32 = False
        for switch in switches:
            switch.fp32_precision = "ieee"
        yield


def _switch(name: str) -> object:
    library, operation = name.split(".")
    return getattr(getattr(torch.backends, library), operation, None)
