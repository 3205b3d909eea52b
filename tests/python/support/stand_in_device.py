"""A device that is as strict as a card, and computes on the CPU. `install` changes the process for good.

Its tensors are plain ones, whose storage points into host memory. Each kernel runs the CPU's on that memory.
"""

import math
import weakref
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor
from torch._C import DisableTorchFunction, DispatchKey, DispatchKeySet
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

NAME = "standin"

aten = torch.ops.aten
_CPU = DispatchKeySet(DispatchKey.CPU)
_TorchGenerator = torch.Generator
_libraries = []  # a kernel is registered for as long as its library lives
# As on a card, these take their indices from the CPU too.
_INDEXING = ("aten::index", "aten::index_put_", "aten::_index_put_impl_")


class Memory:
    """In bytes. A storage counts for as long as any tensor holds it."""

    def __init__(self):
        self.current = self.peak = self.allocations = 0
        self._budget, self._refused = math.inf, None

    def hold(self, storage):
        size = storage.nbytes()
        self.allocations += 1
        if self.current + size > self._budget or self.allocations == self._refused:
            raise torch.OutOfMemoryError(f"{NAME} cannot allocate {size} bytes beside {self.current}")
        self.current += size
        self.peak = max(self.peak, self.current)
        weakref.finalize(storage, self._release, size)

    @contextmanager
    def limited(self, *, spare=math.inf, refusing=None):
        """With `spare` bytes free. Or only the allocation numbered `refusing` fails, as a large one would."""
        self._budget, self._refused = self.current + spare, refusing and self.allocations + refusing
        try:
            yield
        finally:
            self._budget, self._refused = math.inf, None

    def _release(self, size):
        self.current -= size


memory = Memory()
waits = []  # the operators that would have made the host wait for a card


class _GeneratorType(type(_TorchGenerator)):
    def __instancecheck__(cls, value):
        return type.__instancecheck__(_TorchGenerator, value)


class _Generator(_TorchGenerator, metaclass=_GeneratorType):
    """Takes the place of `torch.Generator`, to which a back end in Python cannot add a device."""

    def __new__(cls, device="cpu"):
        return super().__new__(cls) if torch.device(device).type == NAME else _TorchGenerator(device)

    @property
    def device(self):
        return torch.device(NAME, 0)


class _Module:
    """`torch.standin`, with what is needed of `torch.cuda`'s functions."""

    def __init__(self):
        self.generator = _TorchGenerator.__new__(_Generator)
        self.is_available = self.is_initialized = lambda: True
        self._is_in_bad_fork = lambda: False
        self.current_device, self.device_count = lambda: 0, lambda: 1
        self.get_amp_supported_dtype = lambda: [torch.bfloat16, torch.float16]

    def manual_seed_all(self, seed):
        self.generator.manual_seed(seed)

    def get_rng_state(self, device=NAME):
        return self.generator.get_state()

    def set_rng_state(self, state, device=NAME):
        self.generator.set_state(state)


def install():
    _setup_privateuseone_for_python_backend(NAME, _Module())
    torch.Generator = _Generator
    clone = torch.UntypedStorage.clone  # `deepcopy` needs it, and a back end in Python has no allocator
    torch.UntypedStorage.clone = lambda one: _storage(clone(one.host)) if hasattr(one, "host") else clone(one)
    library = torch.library.Library("aten", "IMPL")
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    for name in torch._C._dispatch_get_all_op_names():
        is_primitive = has_kernel(name, "CPU") and not has_kernel(name, "CompositeImplicitAutograd")
        if name.startswith("aten::") and (is_primitive or name in _OWN_KERNELS):
            packet, _, overload = name.removeprefix("aten::").partition(".")
            operator = getattr(getattr(aten, packet), overload or "default")
            kernel = _OWN_KERNELS.get(name, _relabel if operator.is_view else _compute)
            library.impl(operator, partial(_unwatched, kernel, operator), "PrivateUse1")
    others = torch.library.Library("_", "IMPL")
    others.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for operator in (aten.linear.default, aten.matmul.default):
        library.impl(operator, partial(_unwatched, _autocast, operator), "AutocastPrivateUse1")
    _libraries.extend([library, others])
    torch.Tensor.pin_memory = _pinned


def install_operators(namespace):
    """Lets a library's operators take tensors of this device too."""
    library = torch.library.Library(namespace, "IMPL")
    for name in torch._C._dispatch_get_all_op_names():
        has_kernel = partial(torch._C._dispatch_has_kernel_for_dispatch_key, name)
        if name.startswith(f"{namespace}::") and has_kernel("CompositeExplicitAutograd"):
            operator = getattr(getattr(torch.ops, namespace), name.partition("::")[2]).default
            library.impl(operator, partial(_unwatched, _compute, operator), "PrivateUse1")
    _libraries.append(library)


def _pinned(tensor):
    copy = tensor.clone()
    copy.untyped_storage().is_pinned_for_stand_in = True
    return copy


def _would_wait(operator, args):
    """Values, or a shape that depends on them, go to the host; or indices come from it."""
    if operator._schema.name in _INDEXING:
        return any(one is not None and (one.is_cpu or one.dtype == torch.bool) for one in args[1])
    return not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}.isdisjoint(operator.tags)


def _unwatched(kernel, operator, /, *args, **kwargs):
    """A card's kernels are out of the sight of function modes and of the CPU's autocast."""
    with DisableTorchFunction(), torch._C._DisableAutocast():
        return kernel(operator, *args, **kwargs)


def _autocast(operator, *args):
    dtype = torch.get_autocast_dtype(NAME)
    return operator(*(value if value is None else value.to(dtype) for value in args))


def _relabel(operator, *args, **kwargs):
    """The CPU's kernel only changes shapes and strides, whatever the device."""
    return operator.redispatch(_CPU, *args, **kwargs)


def _compute(operator, *args, **kwargs):
    schema, given = operator._schema, {}

    def lowered(value, may_be_on_cpu=False):
        if isinstance(value, list | tuple):
            return [lowered(item, may_be_on_cpu) for item in value]
        if isinstance(value, torch.device):
            return torch.device("cpu")
        if isinstance(value, _TorchGenerator) and value.device.type != NAME:
            raise RuntimeError(f"Expected a '{NAME}' device type for generator but found 'cpu'")
        if not isinstance(value, Tensor):
            return value
        if value.is_cpu and value.ndim and not may_be_on_cpu:
            raise RuntimeError(f"{schema.name}: expected all tensors on one device, but found {NAME} and cpu")
        host = _on_host(value)
        given[id(host)] = value, host
        return host

    def raised(value):
        if isinstance(value, list | tuple):
            return type(value)(map(raised, value))
        if not isinstance(value, Tensor):
            return value
        return given[id(value)][0] if id(value) in given else _point(_empty(value.dtype), value)

    is_indexing, is_random = schema.name in _INDEXING, torch.Tag.nondeterministic_seeded in operator.tags
    if schema.is_mutable and args and isinstance(args[0], Tensor) and args[0].is_cpu and "out" not in kwargs:
        raise RuntimeError(f"{schema.name}: cannot write from {NAME} into a tensor on the cpu")
    if _would_wait(operator, args):
        waits.append(schema.name)
    args = [lowered(value, is_indexing and place == 1) for place, value in enumerate(args)]
    kwargs = {name: lowered(value) for name, value in kwargs.items()}
    if any(
        type(one) in (int, float, bool) and str(wanted.type) == "Tensor"
        for one, wanted in zip(args, schema.arguments, strict=False)
    ):  # torch has unwrapped a scalar
        operator = operator.overloadpacket
    with _own_random_state(is_random):
        result = operator(*args, **kwargs)
    for tensor, host in given.values() if schema.is_mutable else ():
        if tensor.shape != host.shape:  # an `out` that was resized
            _point(tensor, host)
    result = raised(result)
    given.clear()  # the two functions refer to themselves, and would hold its tensors until a collection
    return result


@contextmanager
def _own_random_state(is_random):
    if not is_random:
        yield
        return
    own, before = getattr(torch, NAME).generator, torch.get_rng_state()
    torch.set_rng_state(own.get_state())
    try:
        yield
    finally:
        own.set_state(torch.get_rng_state())
        torch.set_rng_state(before)


def _copy(_, source, target, non_blocking=False):
    hosts = [one.untyped_storage() for one in (source, target) if one.is_cpu]
    if hosts and not (non_blocking and hasattr(hosts[0], "is_pinned_for_stand_in")):
        waits.append("aten::copy_")
    _on_host(target).copy_(_on_host(source))
    return target


def _resize(_, tensor, size, *, memory_format=None):
    return _point(tensor, _on_host(tensor).resize_(size, memory_format=memory_format))


def _convolve(_, *args):
    return _compute(aten.convolution.default, *args)


def _histogram(operator, tensor, *args):
    """A card counts integers too, and transformers' experts rely on it."""
    return _compute(operator, tensor.double(), *args).to(tensor.dtype)


def _empty(dtype):
    return torch._C._acc.create_empty_tensor((0,), dtype)


def _on_host(tensor):
    if tensor.is_cpu:
        return tensor
    host = torch.empty(0, dtype=tensor.dtype, device="cpu")
    return host.set_(tensor.untyped_storage().host, tensor.storage_offset(), tensor.shape, tensor.stride())


def _point(tensor, host):
    """Make a tensor of the device hold the memory of `host`."""
    held, storage = host.untyped_storage(), tensor.untyped_storage()
    if getattr(storage, "host", None) is not held or storage.nbytes() != held.nbytes():
        storage = _storage(held)
    place = host.storage_offset(), host.shape, host.stride()
    return _relabel(aten.set_.source_Storage_storage_offset, tensor, storage, *place)


def _storage(host):
    storage = torch._C._construct_storage_from_data_pointer(
        host.data_ptr(), torch.device(NAME, 0), host.nbytes()
    )
    storage.host = host
    memory.hold(storage)
    return storage


_OWN_KERNELS = {
    "aten::_copy_from": _copy,
    "aten::histc": _histogram,
    "aten::resize_": _resize,
    "aten::convolution_overrideable": _convolve,
    "aten::set_.source_Storage_storage_offset": _relabel,
    "aten::set_.source_Storage": _relabel,
    "aten::set_.source_Tensor": _relabel,
}
