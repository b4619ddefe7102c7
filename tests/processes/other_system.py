"""Makes torchverdict's modules, and no others, see Windows or macOS. A .pth file calls it as each Python starts."""

import builtins
import re
import sys

_LINUX_ONLY = r"sched_\w+|pipe2|pidfd_open|memfd_create|posix_fallocate|(get|set|remove)xattr|SIGRT\w+|sigtimedwait"
_POSIX_ONLY = r"""fork\w*|register_at_fork|wait[34]?|waitid|W[A-Z]+|posix_spawnp?|killpg|[gs]et(sid|pgid|pgrp|e?[ug]id)
|[gs]et_blocking|tc[gs]etpgrp|ttyname|uname|sysconf|pread|pwrite|fchmod|O_(CLOEXEC|NOFOLLOW|NONBLOCK|DIRECTORY)|environb
|SIG(?!ABRT|FPE|ILL|INT|SEGV|TERM|_DFL|_IGN)\w+|pthread_\w+|alarm|setitimer|AF_UNIX|MADV_\w+|MAP_\w+|PROT_\w+"""


def imitate(platform):
    is_windows, real_import = platform == "win32", builtins.__import__
    missing = re.compile(f"{_LINUX_ONLY}|{_POSIX_ONLY}" if is_windows else _LINUX_ONLY, re.VERBOSE)

    class Seen:
        def __init__(self, module):
            vars(self)["_module"] = module

        def __setattr__(self, name, value):
            setattr(self._module, name, value)

        def __getattr__(self, name):
            if missing.fullmatch(name):
                raise AttributeError(f"module {self._module.__name__!r} has no attribute {name!r}")
            return platform if name == "platform" else getattr(self._module, name)

    def is_ours(variables):
        return (variables or {}).get("__name__", "").startswith("torchverdict")

    def importing(name, globals=None, locals=None, fromlist=(), level=0):
        if is_windows and is_ours(globals) and name in ("fcntl", "resource", "termios", "pty", "pwd"):
            raise ModuleNotFoundError(f"No module named {name!r}")
        module = real_import(name, globals, locals, fromlist, level)
        is_changed = is_ours(globals) and name in ("os", "sys", "signal", "socket", "_socket", "mmap")
        return Seen(module) if is_changed else module

    def audit(event, details):
        if event == "subprocess.Popen" and sys._getframe(1).f_locals["preexec_fn"]:
            raise ValueError("preexec_fn is not supported on Windows platforms")
        if event == "ctypes.dlopen" and details[0] is None and is_ours(sys._getframe(2).f_globals):
            raise TypeError("argument of type 'NoneType' is not iterable")

    builtins.__import__ = importing
    if is_windows:
        sys.addaudithook(audit)
