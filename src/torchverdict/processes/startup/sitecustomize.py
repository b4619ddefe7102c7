"""Python imports this as it starts, in each process of a watched job. Any release of Python may read it."""

import os
import sys

try:
    if sys.hexversion >= 0x030A0000:
        __import__("torchverdict_startup").follow_if_asked()
finally:
    sys.path[:] = [folder for folder in sys.path if folder != os.path.dirname(__file__)]

# Import the user's own sitecustomize in place of this one. If there is none, Python ignores the ImportError.
del sys.modules[__name__]
__import__(__name__)
