"""The compile caches. A cached graph can carry a bug from one program to another; a cached kernel cannot."""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import shutil

from torch._functorch._aot_autograd.autograd_cache import AOTAutogradCache
from torch._inductor.codecache import FxGraphCache


def warm_up() -> None:
    """What every first compile does, whatever the program. Probing the processor starts several processes."""
    for module in ("compile_fx", "codegen.cpp", "fx_passes.joint_graph", "fx_passes.post_grad", "scheduler"):
        importlib.import_module(f"torch._inductor.{module}")
    with contextlib.suppress(Exception):  # no compiler: the first real compile says so
        importlib.import_module("torch._inductor.cpu_vec_isa").valid_vec_isa_list()
        importlib.import_module("torch._inductor.codecache").torch_key()


def keep_graphs_in(folder: str, start_from_users: bool = False) -> None:
    """For the rest of this process. Compiled kernels are still shared with the user's cache."""
    for cache in (FxGraphCache, AOTAutogradCache):
        users = cache._get_tmp_dir()
        private = os.path.join(folder, os.path.basename(users))
        if start_from_users and os.path.isdir(users):
            shutil.copytree(users, private)
        cache._get_tmp_dir = staticmethod(functools.partial(str, private))  # type: ignore[method-assign]
