"""Private parts of AOTAutograd and Inductor: their passes, kernels, caches and CUDA graphs."""
