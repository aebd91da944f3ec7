"""The kernels in C, which do the work of some PyTorch functions faster on a CPU.

`build` compiles the sources here once for each instruction set, and `library` loads the best
result for this machine.
"""
