"""Makes autotuning's choices, since the interpreter's times say nothing about a GPU's."""

import sys

# The interpreter's time goes by the number of blocks. A few are needed, for the order among them to vary.
BLOCKS, MOST_IN_X, MOST_IN_BLOCK = 4, 4096, 1 << 16


def install(select_algorithm):
    choose = select_algorithm.AlgorithmSelectorCache.__call__
    autotuner = sys.modules["torch._inductor.runtime.triton_heuristics"].CachingAutotuner
    start = autotuner.__init__

    def take_first_template(self, name, choices, *args, **kwargs):
        templates = [each for each in choices if isinstance(each, select_algorithm.TritonTemplateCaller)]
        return choose(self, name, templates[:1] or choices, *args, **kwargs)

    def take_large_blocks(self, *args, **kwargs):
        start(self, *args, **kwargs)
        sizes, hints = self.configs[0].kwargs, self.size_hints
        if hints and sizes.keys() - {"R0_BLOCK"} == {"XBLOCK"}:
            row = sizes.get("R0_BLOCK", hints.get("r0_", 1))
            sizes["XBLOCK"] = max(sizes["XBLOCK"], min(hints["x"] // BLOCKS, MOST_IN_X, MOST_IN_BLOCK // row))

    select_algorithm.AlgorithmSelectorCache.__call__ = take_first_template
    autotuner.__init__ = take_large_blocks
