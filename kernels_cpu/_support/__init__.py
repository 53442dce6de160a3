"""What the compiled kernels are built from: the compiler, threads, vectors and products."""
