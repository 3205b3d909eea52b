"""Stands in for SGLang's compiled kernels, which it imports on a CPU but does not call."""

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType


class _Kernels(ModuleType):
    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return _Kernels(f"{self.__name__}.{name}")

    def __call__(self, *_, **__):
        raise NotImplementedError(f"{self.__name__} is not installed")


class _Finder:
    def find_spec(self, name, *_):
        return ModuleSpec(name, self, is_package=True) if name.startswith("sgl_kernel.") else None

    def create_module(self, spec):
        return _Kernels(spec.name)

    def exec_module(self, module):
        pass


__path__ = []
sys.meta_path.append(_Finder())
sys.modules[__name__].__class__ = _Kernels
