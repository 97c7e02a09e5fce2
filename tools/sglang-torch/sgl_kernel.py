"""Stands in for SGLang's compiled kernels, so that its modules import.

HiCache's `direct` copy for the `layer_first` layout is here in plain torch. Calling any other kernel raises.
"""

import importlib.machinery
import sys

__path__: list[str] = []


def transfer_kv_direct(src_layers, dst_layers, src_indices, dst_indices, page_size):
    for source, target in zip(src_layers, dst_layers, strict=True):
        target[dst_indices] = source[src_indices].to(target.device)


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)

    def missing(*_, **__):
        raise NotImplementedError(f"the kernel {name} is not installed")

    return missing


class _Submodules:
    def find_spec(self, name, path, target=None):
        # SGLang has types of its own for when scalar_type is missing.
        if name.startswith(f"{__name__}.") and not name.endswith(".scalar_type"):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)

    def create_module(self, spec):
        return None

    def exec_module(self, module):
        module.__getattr__, module.transfer_kv_direct = __getattr__, transfer_kv_direct


sys.meta_path.append(_Submodules())
