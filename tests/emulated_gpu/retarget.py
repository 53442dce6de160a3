"""Rewrites a kernel's LLVM IR for a GPU as IR for the host.

Plain arithmetic and branches stay as they are. Each access to memory, each intrinsic of the GPU and
each piece of inline PTX becomes the call of a stub, which is told its site: its line in the IR.
"""

import re

from tests.emulated_gpu import amd, nvidia
from tests.emulated_gpu.literals import with_plain_literals
from tests.emulated_gpu.stubs import (
    GLOBAL,
    SHARED,
    TYPE,
    Stub,
    UnknownInstructionError,
    bytes_of,
    constant,
    split_at_commas,
    type_of,
)

_SHARED_BASE = f"inttoptr (i64 {1 << 20} to ptr addrspace(3))"  # as in runtime/memory.h
_CONSTANT_SPACE = 4  # which holds the launch's own arguments

_OF_A_GPU = r"(?:llvm\.amdgcn\.|llvm\.nvvm\.|__nvvm_)[\w.]+"
_LEFT_OUT = re.compile(rf"[!;]|target |attributes |@global_smem|\s+#dbg_|declare .*@{_OF_A_GPU}")
_ANNOTATIONS = re.compile(r",? ![\w.]+ !\d+| #\d+")
_ATTRIBUTES = re.compile(
    r" (?:noundef|nonnull|align \d+|(?:range|nofpclass|dereferenceable\w*)\([^)]*\)"
    r"|nnan|ninf|nsz|arcp|contract|afn|reassoc|fast)(?= )"
)
_ASSIGNMENT = r"\s+(?:(?P<target>%\S+) = )?"
_CALL = re.compile(
    rf"{_ASSIGNMENT}(?:tail )?call (?P<result>{TYPE}) "
    rf'(?:@(?P<name>{_OF_A_GPU})|asm (?:sideeffect )?"(?P<ptx>.*)", "(?P<constraints>.*)")'
    r"\((?P<values>.*)\)"
)
_ACCESS = re.compile(
    rf"{_ASSIGNMENT}(?P<name>load|store) (?P<moved>(?:{TYPE}).*?), "
    r"(?P<pointer>ptr addrspace\((?P<space>\d+)\) .*), align (?P<alignment>\d+)"
)
_PLAIN_ARITHMETIC = re.compile(r"= f(add|sub|mul) ")
_FENCE = re.compile(r'\s+fence syncscope\("(workgroup|wavefront)"\) (release|acquire)\b')
_UNCHECKED = re.compile(
    rf"\b(load|store|fence|atomicrmw|cmpxchg|addrspacecast|asm)\b|@llvm\.(masked|mem)|@{_OF_A_GPU}"
)


class _Module:
    def __init__(self, arch):
        self._arch, self._stubs, self._callees = arch, {}, set()
        self._definitions, self._is_fenced = [], False

    def _call_stub(self, site, target, result, values, key, write):
        """The line that calls a stub. `write(stub, parameters)` fills it, once for each `key`."""
        key = key, result, *map(type_of, values)
        if key not in self._stubs:
            self._stubs[key], stub = f"@stub{len(self._stubs)}", Stub(result)
            parameters = [f"{type_of(value)} %x{index}" for index, value in enumerate(values)]
            returned = write(stub, parameters)
            signature = f"{result} {self._stubs[key]}({', '.join(['i32 %site', *parameters])})"
            self._definitions += [f"define internal {signature} noinline {{"]
            self._definitions += ["store i32 %site, ptr @gpu_site", *stub.lines]
            self._definitions += [f"ret {returned}", "}"]
            self._callees |= stub.callees
        call = f"call {result} {self._stubs[key]}({', '.join([f'i32 {site}', *values])})"
        return f"{target} = {call}" if target else call

    def _instruction(self, site, call):
        name, values = call["name"], split_at_commas(call["values"])
        constants, is_fenced = list(map(constant, values)), self._is_fenced
        if name == "llvm.amdgcn.s.barrier":
            self._is_fenced = False

        def write(stub, parameters):
            if name is None:
                return nvidia.inline_ptx(stub, call["ptx"], call["constraints"], parameters)
            if name.startswith("llvm.amdgcn."):
                return amd.intrinsic(stub, name, parameters, constants, self._arch, is_fenced)
            return nvidia.intrinsic(stub, name, parameters, constants)

        key = (name, *constants, is_fenced) if name else (call["ptx"], call["constraints"])
        return self._call_stub(site, call["target"], call["result"], values, key, write)

    def _access(self, site, access):
        name, space, alignment = access["name"], int(access["space"]), int(access["alignment"])
        if name == "load" and space == _CONSTANT_SPACE:
            return access[0]
        kind = type_of(access["moved"])
        if space not in (GLOBAL, SHARED) or kind in ("atomic", "volatile"):
            raise UnknownInstructionError(f"this kind of {name}")

        def write(stub, parameters):
            place = space, parameters[0], bytes_of(kind), alignment, True
            if name == "load":
                return stub.call("load", *place, 0)
            return stub.call("store", parameters[1:], *place)

        result, stored = (kind, []) if name == "load" else ("void", [access["moved"]])
        values, key = [access["pointer"], *stored], (name, alignment)
        return self._call_stub(site, access["target"], result, values, key, write)

    def rewritten(self, site, line):
        """One line of a function's body."""
        if fence := _FENCE.match(line):
            # AMD's fence before a barrier orders global memory too, unless its metadata narrows it.
            if fence.groups() == ("workgroup", "release"):
                self._is_fenced = "!mmra" not in line
            return ""
        line = _ANNOTATIONS.sub("", line).replace("@global_smem", _SHARED_BASE)
        before, quote, after = line.rpartition('"')  # which ends any inline PTX
        line = before + quote + with_plain_literals(after)
        if not _UNCHECKED.search(line):
            # A GPU's compiler fuses multiplications with additions, so the host's may too.
            return _PLAIN_ARITHMETIC.sub(r"\g<0>contract ", line)
        if call := _CALL.fullmatch(_ATTRIBUTES.sub("", line)):
            return self._instruction(site, call)
        if access := _ACCESS.fullmatch(line):
            return self._access(site, access)
        raise UnknownInstructionError("this instruction")

    def ending(self):
        declarations = [f"declare void @{name}()" for name in sorted(self._callees)]
        return [*self._definitions, *declarations, "@gpu_site = external global i32"]


def retarget(ir, arch):
    """The IR for the host, and how many parameters the kernel has.

    Its function `kernel` takes a pointer to the arguments, each in a word of 64 bits.
    """
    if re.search(r'"amdgpu-synchronize-as", !"(?!local")', ir):
        raise UnknownInstructionError("a fence that is narrowed to other memory than the shared")
    module, lines = _Module(arch), []
    for site, line in enumerate(ir.splitlines(), 1):
        if _LEFT_OUT.match(line):
            continue
        if found := re.match(r"define .*?_kernel void @\w+\((.*)\)", line):
            parameters = [(type_of(each), each.split()[-1]) for each in split_at_commas(found[1])]
            signature = ", ".join(f"{kind} {name}" for kind, name in parameters)
            lines.append(f"define internal void @body({signature}) noinline {{")
        elif line.startswith(" "):
            try:
                lines.append(module.rewritten(site, line))
            except UnknownInstructionError as error:
                raise UnknownInstructionError(f"{error}, as it is used in\n{line[:600]}") from None
        elif (
            not line.startswith("declare") or "@llvm." not in line
        ):  # LLVM knows its own intrinsics
            lines.append(_ANNOTATIONS.sub("", line))

    entry, arguments = Stub("void"), []
    for index, (kind, _) in enumerate(parameters):
        word = entry.compute("ptr", f"getelementptr i64, ptr %words, i64 {index}")
        arguments.append(entry.compute(kind, f"load {kind}, {word}"))
    lines += ["define void @kernel(ptr %words) {", *entry.lines]
    lines += [f"call void @body({', '.join(arguments)})", "ret void", "}"]
    return "\n".join([*lines, *module.ending()]), len(parameters)
