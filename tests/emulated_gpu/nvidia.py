"""NVIDIA's intrinsics and inline PTX, as calls of `runtime/nvidia.h` and `runtime/hopper.h`."""

import re

from tests.emulated_gpu.stubs import (
    FORMATS,
    GLOBAL,
    SHARED,
    UnknownInstructionError,
    bytes_of,
    split_at_commas,
    type_of,
)

_SHUFFLES = ["idx", "up", "down", "bfly"]  # these three lists follow the runtime's enums
_REDUCTIONS = ["add", "min", "max"]
_QUEUES = ["cp.async", "cp.async.bulk", "wgmma"]
_ALL_LANES = -1

_ARITHMETIC = {"ex2": "exp2", "lg2": "log2"}
_ARITHMETIC |= {name: name for name in ("sqrt", "rsqrt", "fabs", "div", "fma")}
# A hint for the cache, and the fences that make ordinary writes visible to asynchronous
# instructions. Here those see every write, so a missing fence of this kind is not caught.
_NO_EFFECT = re.compile(r"createpolicy\.|wgmma\.fence\.|fence\.proxy\.async")


def intrinsic(stub, full_name, values, constants):
    """Write the stub of an intrinsic. `constants` has each value's number, where that is fixed."""
    name = full_name.removeprefix("llvm.nvvm.")
    if _NO_EFFECT.match(name):
        return "void"
    if name == "__nvvm_reflect":
        return stub.call("reflect", *values)

    if name == "div.approx.f":
        return stub.call("quick_div", False, *values)
    found = re.fullmatch(r"(\w+)(?:\.approx|\.rn|\.full)?(\.ftz)?(?:\.f|\.f32)?", name)
    if found and found[1] in _ARITHMETIC and not name.startswith("div.approx"):
        return stub.call(_ARITHMETIC[found[1]], bool(found[2]), *values)
    if found := re.fullmatch(r"(add|fma)\.rn\.d", name):
        return stub.call(f"{found[1]}_doubles", *values)
    if name in ("lohi.i2d", "d2i.lo", "d2i.hi"):  # a double from its two words, and one of those
        return stub.call("copy", values, 4 if name == "d2i.hi" else 0, bytes_of(stub.result))

    if name == "read.ptx.sreg.tid.x":
        return stub.call("thread_id")
    if found := re.fullmatch(r"read\.ptx\.sreg\.(n?)ctaid\.([xyz])", name):
        return stub.call("program_count" if found[1] else "program_id", "xyz".index(found[2]))
    if name == "barrier.cta.sync.aligned.all" and constants == [0]:
        return stub.call("barrier", True)
    if name == "bar.warp.sync" and constants == [_ALL_LANES]:
        return stub.call("wave_barrier")

    if name == "elect.sync" and constants == [_ALL_LANES]:
        return stub.call("elect")
    found = re.fullmatch(r"shfl\.sync\.(\w+)\.[if]32", name)
    if found and constants[0] == _ALL_LANES:
        return stub.call("shuffle", _SHUFFLES.index(found[1]), values[1:2], *values[2:])
    found = re.fullmatch(r"redux\.sync\.(add|min|max)", name)
    if found and constants[1] == _ALL_LANES:
        return stub.call("redux", _REDUCTIONS.index(found[1]), values[0])
    if found := re.fullmatch(r"(ld|st)matrix\.sync\.aligned\.m8n8\.x(\d)(\.trans)?\.b16\.p3", name):
        stored = [values[1:]] if found[1] == "st" else []
        return stub.call(f"{found[1]}matrix", *stored, values[0], int(found[2]), bool(found[3]))

    found = re.fullmatch(r"(.+)\.(commit|wait)[._]group(\.read|\.sync\.aligned)?", name)
    if found and found[1] in _QUEUES:
        return stub.call(f"{found[2]}_group", _QUEUES.index(found[1]), *values)
    raise UnknownInstructionError(full_name)


class _Registers:
    """The operands $0, $1 and so on of a piece of inline PTX. Its outputs come first."""

    def __init__(self, stub, constraints, inputs):
        self._stub, self._is_structure = stub, stub.result.startswith("{")
        self._outputs = [] if stub.result == "void" else split_at_commas(stub.result.strip("{}"))
        self._values = [f"{kind} zeroinitializer" for kind in self._outputs] + inputs
        for constraint, value in zip(constraints[len(self._outputs) :], inputs, strict=True):
            if constraint.isdigit():  # this input is what that output starts as
                self._values[int(constraint)] = value

    def read(self, operand):
        """The value of "$3", of "0x10", or of the address "[ $3 + 16 ]"."""
        if address := re.fullmatch(r"\[ ?(\$\d+)(?: \+ (\w+))? ?\]", operand):
            base = self._stub.word(self.read(address[1]))
            return self._stub.compute("i64", f"add {base}, {int(address[2] or '0', 0)}")
        return self._values[int(operand[1:])] if operand.startswith("$") else int(operand, 0)

    def read_all(self, operand):
        """The values of "{ $0, $1 }", or of a single register, as a list."""
        return [self.read(register) for register in re.findall(r"\$\d+", operand)]

    def write(self, operand, function, *values):
        """Call the runtime, and put its results into the registers of `operand`."""
        numbers = [int(number) for number in re.findall(r"\$(\d+)", operand)]
        kinds = [self._outputs[number] for number in numbers]
        whole = self._stub.call(function, *values, result="{ " + ", ".join(kinds) + " }")
        for index, (number, kind) in enumerate(zip(numbers, kinds, strict=True)):
            self._values[number] = self._stub.compute(kind, f"extractvalue {whole}, {index}")

    def result(self):
        outputs = self._values[: len(self._outputs)]
        if self._is_structure:
            return self._stub.joined(outputs)
        return outputs[0] if outputs else "void"


_WAITING_LOOP = re.compile(
    r"\{ \.reg \.pred complete; waitLoop: "
    r"mbarrier\.try_wait\.parity\.shared(::cta)?\.b64 complete, \[\$0\], \$1; "
    r"@!complete bra\.uni waitLoop; \}"
)


def inline_ptx(stub, text, constraints, values):
    """Write the stub of a piece of inline PTX, as the IR quotes it."""
    lines = text.replace(r"\09", " ").split(r"\0A")
    text = " ".join(" ".join(line.partition("//")[0] for line in lines).split())
    if _WAITING_LOOP.fullmatch(text):
        return stub.call("mbarrier_wait", *values)
    registers = _Registers(stub, constraints.split(",") if constraints else [], values)
    for statement in text.rstrip(";").split(";"):
        guard, name, rest = re.fullmatch(r" ?(?:@(\$\d+) )?(\S+) ?(.*)", statement).groups()
        if guard:
            _guarded_statement(stub, registers, name, split_at_commas(rest), registers.read(guard))
        elif not _NO_EFFECT.match(name):
            _statement(stub, registers, name, split_at_commas(rest))
    return registers.result()


def _statement(stub, registers, name, operands):
    """The instructions that have no predicate. Any other is tried as one whose predicate holds."""
    read, read_all = registers.read, registers.read_all
    if re.fullmatch(r"mov\.[ub](16|32|64)", name):
        source = read(operands[1])
        source = stub.word(source) if isinstance(source, int) else source
        size = bytes_of(type_of(read(operands[0])))
        registers.write(operands[0], "copy", [source], 0, size)
    elif name == "tanh.approx.f32":
        registers.write(operands[0], "tanh", False, read(operands[1]))
    elif found := re.fullmatch(
        r"mma\.sync\.aligned\.m16n8k(\d+)\.row\.col\.f32\.(\w+)\.\2\.f32", name
    ):
        kind = _format(name, found[2], found[1])
        registers.write(operands[0], "mma", *map(read_all, operands[1:]), kind)
    elif found := re.fullmatch(
        r"wgmma\.mma_async\.sync\.aligned\.m64n(\d+)k(\d+)\.f32\.(\w+)\.\3", name
    ):
        d, a, b, adds_d, sign_of_a, sign_of_b, *transposes = operands
        if (sign_of_a, sign_of_b) != ("1", "1"):
            raise UnknownInstructionError(f"{name} with a negated operand")
        a_and_its_descriptor = (read_all(a), 0) if a.startswith("{") else (0, read(a))
        transposes = [0, 0, *map(read, transposes)][-2:]  # registers and TF32 are never transposed
        arguments = *a_and_its_descriptor, read(b), read_all(d), read(adds_d), *transposes
        registers.write(d, "wgmma", *arguments, int(found[1]), _format(name, found[3], found[2]))
    elif name == "wgmma.wait_group.sync.aligned":
        stub.call("wait_group", _QUEUES.index("wgmma"), read(operands[0]), result="void")
    else:
        _guarded_statement(stub, registers, name, operands, True)


def _format(name, kind, depth):
    if (kind, depth) not in (("f16", "16"), ("bf16", "16"), ("tf32", "8")):
        raise UnknownInstructionError(name)
    return FORMATS[kind]


_LOAD_OR_STORE = re.compile(
    r"(ld|st)\.(global|shared|shared::cta)(?:\.L[12]::\w+)*(?:\.v([248]))?\.b(8|16|32|64)"
)
_LOAD_BOX = re.compile(
    r"cp\.async\.bulk\.tensor\.3d\.shared::(cta|cluster)\.global\.mbarrier::complete_tx::bytes"
)


def _guarded_statement(stub, registers, name, operands, is_enabled):
    """The instructions that a predicate may turn off for some lanes."""
    read, read_all = registers.read, registers.read_all

    def call(function, *values):
        stub.call(function, *values, is_enabled, result="void")

    def map_and_corner(operand):
        tensor_map, corner = split_at_commas(operand.strip("[]"))
        return read(tensor_map), read_all(corner)

    # A vector of bytes is unknown, because its registers have 16 bits, and so lie with gaps.
    if (found := _LOAD_OR_STORE.fullmatch(name)) and not (found[3] and found[4] == "8"):
        space = GLOBAL if found[2] == "global" else SHARED
        size = int(found[3] or 1) * int(found[4]) // 8  # to which the address must be aligned too
        if found[1] == "ld":
            arguments = space, read(operands[1]), size, size, is_enabled, read_all(operands[0])
            registers.write(operands[0], "load", *arguments)
        else:
            call("store", read_all(operands[1]), space, read(operands[0]), size, size)
    elif re.fullmatch(r"cp\.async\.c[ag]\.shared\.global", name) and len(operands) == 4:
        call("copy_async", *map(read, operands))
    elif _LOAD_BOX.fullmatch(name):
        call("load_box", read(operands[0]), *map_and_corner(operands[1]), read(operands[2]))
    elif name == "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group":
        call("store_box", read(operands[1]), *map_and_corner(operands[0]))
    elif found := re.fullmatch(
        r"mbarrier\.(init|inval|arrive\.expect_tx)\.shared(::cta)?\.b64", name
    ):
        used = [read(operand) for operand in operands if operand != "_"]
        call(f"mbarrier_{found[1].replace('.', '_')}", *used)
    else:
        raise UnknownInstructionError(name)
