"""From numba functions on pointers and vectors to machine code."""
