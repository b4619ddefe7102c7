"""The compile caches. A cached graph can carry a bug from one program to another; a cached kernel cannot."""

import contextlib
import functools
import importlib
import os
import shutil

import sympy
import torch
from torch._functorch import config as aot_config
from torch._functorch._aot_autograd.autograd_cache import AOTAutogradCache
from torch._inductor import codecache, config, cpu_vec_isa
from torch._inductor.async_compile import AsyncCompile
from torch._inductor.codecache import FxGraphCache

from torchverdict.compat.training import autograd


def prepare() -> None:
    """Do the one-time work of a process's first compile: imports, hashing torch and probing the CPU."""
    with contextlib.suppress(Exception):  # no compiler, say: the program's own compile will report that
        importlib.import_module("torch._inductor.compile_fx")
        codecache.torch_key()
        cpu_vec_isa.pick_vec_isa()
        # Its first call imports a library of physical units.
        sympy.simplify(sympy.Symbol("x") + 1)


def warm_up() -> None:
    """Compile two small functions in a process that will fork.

    Each fork would otherwise load the patterns and preprocess the C++ headers.
    """
    autograd.start_without_threads()
    prepare()
    with (
        contextlib.suppress(Exception),  # no compiler, say: a later compile will report that
        config.patch(fx_graph_cache=False),
        aot_config.patch(enable_autograd_cache=False),
    ):
        torch.compile(lambda x: x.sin() @ x)(torch.ones(2, 2, requires_grad=True))
        torch.compile(lambda x: x + 1, options={"cpp.simdlen": 1})(torch.ones(2))
    torch._dynamo.reset()
    forget_compile_threads()


def forget_compile_threads() -> None:
    """Drop Inductor's thread pool. A fork inherits the pool without its threads, and would wait for them for ever."""
    AsyncCompile.pool.cache_clear()


def keep_graphs_in(folder: str, start_from_users: bool = False) -> None:
    """Point the graph caches at `folder` for the rest of this process.

    Kernels are still shared with the user's cache.
    """
    for cache in (FxGraphCache, AOTAutogradCache):
        users = cache._get_tmp_dir()
        private = os.path.join(folder, os.path.basename(users))
        if start_from_users and os.path.isdir(users):
            # Entries are replaced by renaming, so nothing is ever written through these links.
            with contextlib.suppress(shutil.Error):  # another program may be clearing it
                shutil.copytree(users, private, copy_function=os.symlink)
        cache._get_tmp_dir = staticmethod(functools.partial(str, private))  # type: ignore[method-assign]
