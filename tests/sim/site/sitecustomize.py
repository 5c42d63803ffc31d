"""Puts torch on the simulated GPUs, in every interpreter that imports it."""

import ctypes
import importlib.util
import os
import sys

KERNELS = os.path.join(os.path.dirname(os.path.dirname(__file__)), "cpu_kernels.py")
RUNTIME = os.path.join(os.environ["CUDA_SIM"], "lib", "libcudart.so.13")


class AroundTorch:
    def find_spec(self, name, path=None, target=None):
        if name != "torch" or self not in sys.meta_path:
            return None
        sys.meta_path.remove(self)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            sys.meta_path.insert(0, self)
        if spec is None:
            return None
        load = spec.loader.exec_module

        def load_on_simulator(module):
            # torch's libraries then find their runtime loaded, and do not look for the wheel's.
            ctypes.CDLL(RUNTIME, os.RTLD_GLOBAL)
            load(module)
            kernels = importlib.util.spec_from_file_location("cpu_kernels", KERNELS)
            sys.modules[kernels.name] = importlib.util.module_from_spec(kernels)
            kernels.loader.exec_module(sys.modules[kernels.name])

        spec.loader.exec_module = load_on_simulator
        return spec


# A process on one simulated machine may enter another, and only that one's hook must run.
others = [each for each in sys.meta_path if type(each).__name__ != AroundTorch.__name__]
sys.meta_path[:] = AroundTorch(), *others
