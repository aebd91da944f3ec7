"""The kernels in C, which do the work of some PyTorch functions faster on a CPU.

`build` compiles the sources here once for each instruction set, and `library` loads the best
result for this machine. A function with a kernel asks `calls.can_use` whether to call it, and
otherwise goes on in PyTorch, which is the definition.
"""
