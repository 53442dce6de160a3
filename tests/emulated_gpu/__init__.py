"""Executes the Triton kernels on a CPU, as Triton compiles them for an AMD or an NVIDIA GPU.

Triton's interpreter runs a kernel's Python. This runs the LLVM IR that the compiler makes of it,
with the card's own layouts, shared memory, barriers and matrix instructions, and with a fibre for
each thread. It stops at a race, at a stray access, and at an instruction that it does not know.

    driver.py      stands in for the GPU's driver, and is where to start reading
    program.py     builds a kernel for the host, launches it, and explains what was found
    retarget.py    rewrites the GPU's IR, so that it calls a stub for each of the GPU's instructions
    literals.py    helps with that where two versions of LLVM write floats differently
    stubs.py       writes those stubs, which call the runtime
    amd.py         says which function of the runtime stands for each of AMD's instructions
    nvidia.py      does so for NVIDIA's
    runtime/       is C++: threads, memory, the race detector, and what each instruction does
    card.py        joins all that to the stand-in for CUDA, for whole commands
    jobs.py        has what the tests run, in a process of its own

To add an instruction, write it in its maker's file under `runtime/`, and name the published
description that you followed. It must call `pause_for(TO_ACCESS)` before it touches memory, do that
through an `Access`, and reach other lanes through `exchange`. Then call it from `amd.py` or
`nvidia.py`. Nothing checks that the two sides agree, so compare these, in which a list arrives as a
pointer to its values, and a single integer as 64 bits:

    stub.call("swizzle", [value], pattern)
    INSTRUCTION gpu_swizzle(u32* result, const u32* value, u64 pattern)

It needs g++, llvmlite, and Linux on x86-64 with AVX2. It cannot share a process with the
interpreter. `docs/hardware.md` says what it cannot see.
"""

TARGETS = ("gfx90a", "gfx942", "gfx1100", "sm_75", "sm_80", "sm_89", "sm_90", "sm_120")
