"""The compile caches. A cached graph can carry a bug from one program to another; a cached kernel cannot."""

import contextlib
import functools
import os
import shutil

import torch
from torch._functorch import config as aot_config
from torch._functorch._aot_autograd.autograd_cache import AOTAutogradCache
from torch._inductor import codecache, config
from torch._inductor.async_compile import AsyncCompile
from torch._inductor.codecache import FxGraphCache

from torchverdict.compat import autograd


def warm_up() -> None:
    """Does, on the CPU, what the first compile of any program does: imports, patterns, probing the processor."""
    autograd.start_without_threads()
    with (
        contextlib.suppress(Exception),  # no compiler, say: the program's own compile will report that
        config.patch(fx_graph_cache=False),
        aot_config.patch(enable_autograd_cache=False),
    ):
        torch.compile(lambda x: x.sin() @ x)(torch.ones(2, 2, requires_grad=True))
        # Each fork would otherwise hash all of torch's source, and preprocess the headers for scalar kernels.
        codecache.torch_key()
        torch.compile(lambda x: x + 1, options={"cpp.simdlen": 1})(torch.ones(2))
    torch._dynamo.reset()
    forget_compile_threads()


def forget_compile_threads() -> None:
    """A fork inherits Inductor's pool without its threads, and would wait for them for ever."""
    AsyncCompile.pool.cache_clear()


def keep_graphs_in(folder: str, start_from_users: bool = False) -> None:
    """For the rest of this process. Compiled kernels are still shared with the user's cache."""
    for cache in (FxGraphCache, AOTAutogradCache):
        users = cache._get_tmp_dir()
        private = os.path.join(folder, os.path.basename(users))
        if start_from_users and os.path.isdir(users):
            # Entries are replaced by renaming, so nothing is ever written through these links.
            with contextlib.suppress(shutil.Error):  # another program may be clearing it
                shutil.copytree(users, private, copy_function=os.symlink)
        cache._get_tmp_dir = staticmethod(functools.partial(str, private))  # type: ignore[method-assign]
