"""Which of a model's weights no call has used yet."""

from typing import Any

from torch import Tensor, nn

from logitcheck.traces.visibility import hides_operations

METADATA = {getattr(Tensor, name).__get__ for name in ("dtype", "device", "shape")}


class Usage:
    """A weight is used once its module has run, or an operation such as a fused kernel has read it."""

    def __init__(self, model: nn.Module) -> None:
        self._unused = {id(weight): name for name, weight in model.named_parameters() if weight.numel()}

    @property
    def unused(self) -> list[str]:
        return list(self._unused.values())

    @property
    def has_unused(self) -> bool:
        return bool(self._unused)

    def note_call(self, module: nn.Module) -> None:
        for weight in module.parameters(hides_operations(module)):
            self._unused.pop(id(weight), None)

    def note_operation(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        for value in (*args, *kwargs.values()) if function not in METADATA else ():
            for item in value if type(value) in (list, tuple) else (value,):
                self._unused.pop(id(item), None)
