"""Makes autotuning's choices, since the interpreter's times say nothing about a GPU's."""

import math
import re
import sys

# The interpreter's time goes by the number of blocks. A few are needed, for the order among them to vary.
BLOCKS, MOST_IN_X, MOST_IN_BLOCK = 4, 4096, 1 << 16


def tile_size(template):
    return math.prod(int(size) for size in re.findall(r"BLOCK_[MNK]=(\d+)", template.description))


def install(select_algorithm):
    choose = select_algorithm.AlgorithmSelectorCache.__call__
    autotuner = sys.modules["torch._inductor.runtime.triton_heuristics"].CachingAutotuner
    start = autotuner.__init__

    def take_largest_template(self, name, choices, *args, **kwargs):
        templates = [each for each in choices if isinstance(each, select_algorithm.TritonTemplateCaller)]
        return choose(self, name, sorted(templates, key=tile_size)[-1:] or choices, *args, **kwargs)

    def take_large_blocks(self, *args, **kwargs):
        start(self, *args, **kwargs)
        sizes, hints = self.configs[0].kwargs, self.size_hints
        if hints and sizes.keys() - {"R0_BLOCK"} == {"XBLOCK"}:
            row = sizes.get("R0_BLOCK", hints.get("r0_", 1))
            sizes["XBLOCK"] = max(sizes["XBLOCK"], min(hints["x"] // BLOCKS, MOST_IN_X, MOST_IN_BLOCK // row))

    select_algorithm.AlgorithmSelectorCache.__call__ = take_largest_template
    autotuner.__init__ = take_large_blocks
