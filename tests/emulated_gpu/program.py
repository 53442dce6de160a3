"""A kernel built for the host: launching it, and saying where in the Python a fault lies."""

import ctypes
import functools
import hashlib
import linecache
import re
import subprocess
import tempfile
from pathlib import Path

import llvmlite.binding as llvm
from triton.runtime.cache import get_cache_manager

from tests.emulated_gpu.retarget import retarget
from tests.emulated_gpu.stubs import UnknownInstructionError

_RUNTIME = Path(__file__).with_name("runtime")


class Fault(Exception):
    """A race, a stray or misaligned access, or a wait that cannot end."""


class _Launch(ctypes.Structure):  # this and the next are as in runtime/threads.h
    _fields_ = [
        ("kernel", ctypes.c_void_p),
        ("arguments", ctypes.c_char_p),
        ("grid", ctypes.c_uint64 * 3),
        ("waves", ctypes.c_uint64),
        ("wave_size", ctypes.c_uint64),
        ("shared_bytes", ctypes.c_uint64),
        ("tensor_count", ctypes.c_uint64),
        ("tensors", ctypes.POINTER(ctypes.c_uint64 * 2)),
    ]


class _Finding(ctypes.Structure):
    _fields_ = [
        ("what", ctypes.c_char_p),
        ("site", ctypes.c_uint32),
        ("other_site", ctypes.c_uint32),
    ]


def _cached_library(source, build):
    """The path of a library in Triton's cache. If `source` is new, `build(path)` writes it."""
    cache = get_cache_manager(hashlib.sha256(source.encode()).hexdigest())
    if path := cache.get_file("emulated.so"):
        return path
    with tempfile.TemporaryDirectory() as folder:
        build(built := Path(folder, "emulated.so"))
        return cache.put(built.read_bytes(), built.name, binary=True)


@functools.cache
def _runtime():
    command = "g++ -std=c++20 -O3 -march=haswell -fno-strict-aliasing -fvisibility=hidden"
    command += " -shared -fPIC launch.cpp -o"

    def build(path):
        subprocess.run([*command.split(), path], cwd=_RUNTIME, check=True)

    sources = [path.read_text() for path in sorted(_RUNTIME.iterdir())]
    library = ctypes.CDLL(_cached_library("".join([command, *sources]), build), ctypes.RTLD_GLOBAL)
    library.launch_kernel.restype = _Finding
    return library


def _compile_for_the_host(ir, path):
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    module = llvm.parse_assembly(ir)
    module.verify()
    host = llvm.Target.from_default_triple()
    machine = host.create_target_machine("haswell", opt=1, reloc="pic", codemodel="small")
    path.with_suffix(".o").write_bytes(machine.emit_object(module))
    subprocess.run(["ld", "-shared", path.with_suffix(".o"), "-o", path], check=True)


class Program:
    def __init__(self, name, ir, arch):
        self.name, self._ir = name, ir
        try:
            host_ir, self._parameter_count = retarget(ir, arch)
        except UnknownInstructionError as error:
            raise UnknownInstructionError(f"{name}: the emulator does not know {error}") from None
        _runtime()  # whose functions the kernel's library needs as it loads
        build = functools.partial(_compile_for_the_host, host_ir)
        self._library = ctypes.CDLL(_cached_library(host_ir, build))

    def run(self, grid, metadata, words, spans):
        """`words` has the arguments. The kernel may touch the `spans` of addresses, and no more."""
        assert len(words) == self._parameter_count, f"{self.name} takes other arguments"
        finding = _runtime().launch_kernel(
            ctypes.byref(
                _Launch(
                    kernel=ctypes.cast(self._library.kernel, ctypes.c_void_p),
                    arguments=b"".join(words),
                    grid=grid,
                    waves=metadata.num_warps,
                    wave_size=metadata.target.warp_size,
                    shared_bytes=metadata.shared,
                    tensor_count=len(spans),
                    tensors=(ctypes.c_uint64 * 2 * len(spans))(*sorted(spans)),
                )
            )
        )
        if finding.what:
            lines = [f"{self.name} met {finding.what.decode()}", *self._python_of(finding.site)]
            if finding.other_site:
                lines += ["The other place is", *self._python_of(finding.other_site)]
            raise Fault("\n".join(lines))

    def _python_of(self, site):
        """The line of Python that a line of the IR came from, and then those that called it."""
        nodes = dict(re.findall(r"^(!\d+) = (.*)", self._ir, re.MULTILINE))

        def field(node, name):
            found = re.search(rf'\b{name}: "?([^",)]+)', nodes[node])
            return found[1] if found else None

        found = re.search(r"!dbg (!\d+)", self._ir.splitlines()[site - 1])
        if not found:
            yield f"  line {site} of the IR, which the compiler has added"
        location = found[1] if found else None
        while location:
            file, number = field(field(location, "scope"), "file"), int(field(location, "line"))
            path = Path(field(file, "directory") or "", field(file, "filename"))
            yield f"  {path.name}:{number}: {linecache.getline(str(path), number).strip()}"
            location = field(location, "inlinedAt")
