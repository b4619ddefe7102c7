"""Gives each Python process that has this folder on its path the simulated GPU, once it imports torch."""

import importlib.machinery
import os
import sys

ADAPTERS = {
    "torch": "simulated_torch",
    "triton": "simulated_triton",
    "torch._inductor.select_algorithm": "simulated_autotuning",
}


class Finder:
    """torch is left for the program to import, as it would be on a real machine."""

    def find_spec(self, name, path=None, target=None):
        if name not in ADAPTERS:
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def execute_and_adapt(module):
            # torch looks for a device's hooks only once.
            importlib.import_module("simulated_driver")
            execute(module)
            importlib.import_module(ADAPTERS[name]).install(module)

        spec.loader.exec_module = execute_and_adapt
        return spec


os.environ["TRITON_INTERPRET"] = "1"
sys.meta_path.insert(0, Finder())
