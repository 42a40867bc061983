"""Turns the text of one PTX kernel into the instructions of machine.h."""

import re

from tests.support.ptx import native

POISON = 0xFFFFFFFF  # in a register that nothing has written
# In the order of their slots, as in machine.cpp.
SPECIAL_REGISTERS = ["_", "%tid.x", "%laneid", *(f"%{name}.{axis}" for name in ("ctaid", "nctaid") for axis in "xyz")]
HARMLESS_DIRECTIVES = ".version", ".target", ".address_size", ".visible", ".pragma", ".maxnreg"

STATEMENT = re.compile(r"(?:@(!?)(\S+)\s+)?(\S+)\s*(.*)")
OPERAND = re.compile(r"\{[^}]*\}|\[[^\]]*\]|[^,\s]+")
ARRAY = re.compile(r"\.(extern \.shared|local|global) \.align \d+ \.b8 (\S+)\[(\d*)\](?: = \{(.*)\})?")


class NotModelled(Exception):
    pass


class Program:
    def __init__(self, ptx):
        self.initial_slots = [POISON] * len(SPECIAL_REGISTERS)
        self.parameters = []  # the slot of each
        self.tables = []  # constant arrays in global memory: the slot for each one's address, and its bytes
        self.origins = []  # for each instruction: its text, and the file's number and the line that it came from
        self.files = dict(re.findall(r'\.file\s+(\d+) "(.*?)"', ptx))
        self.threads = self.local_bytes = 0
        self._slots = {name: slot for slot, name in enumerate(SPECIAL_REGISTERS) if slot}
        self._register_bits, self._labels, self._steps, self._location = {}, {}, [], ("", "")

        for line in re.sub(r"//.*", "", ptx.partition(".section")[0]).splitlines():
            for statement in line.split(";"):
                self._read(statement.strip().lstrip("{ \t"))  # a brace opens a scope for registers
        self.code = (native.Instruction * len(self._steps))(
            *(
                (handler, guard, (self._labels[operands[0]],) if name.startswith("bra") else operands)
                for name, handler, guard, operands in self._steps
            )
        )

    def describe(self, index):
        statement, (file, line) = self.origins[index]
        return f"`{' '.join(statement.split())}`" + (f" from {self.files[file]}:{line}" if file else "")

    def _read(self, statement):
        if statement in ("", "(", ")", "}"):
            pass
        elif statement[0] == ".":
            self._read_directive(statement)
        elif statement[-1] == ":":
            self._labels[statement[:-1]] = len(self._steps)
        else:
            negated, guard, name, rest = STATEMENT.fullmatch(statement).groups()
            guard = 0 if guard is None else -self._slot(guard) if negated else self._slot(guard)
            for simple_name, *operands in self._simplified(name, [_parsed(each) for each in OPERAND.findall(rest)]):
                if not (handler := native.handler(simple_name, len(operands))):
                    raise NotModelled(f"The emulator doesn't model `{' '.join(statement.split())}`")
                self._steps.append((simple_name, handler, guard, tuple(operands)))
                self.origins.append((statement, self._location))

    def _read_directive(self, statement):
        directive, *words = statement.split()
        if directive == ".loc":
            self._location = words[0], words[1]
        elif directive == ".reg":
            for name in "".join(words[1:]).split(","):
                self._register_bits[name.partition("<")[0]] = 1 if words[0] == ".pred" else int(words[0][2:])
                self._slots.pop(name, None)  # from an earlier scope
        elif directive == ".param":
            self.parameters.append(self._new_slot(words[-1].rstrip(","), 0))
        elif directive == ".reqntid":
            [self.threads] = map(int, words)
        elif array := ARRAY.fullmatch(" ".join([directive, *words])):
            space, name, size, content = array.groups()
            slot = self._new_slot(name, self.local_bytes if space == "local" else 0)
            if space == "local":
                self.local_bytes += int(size) + -int(size) % 16
            elif space == "global":
                self.tables.append((slot, bytes(map(int, content.split(","))).ljust(int(size), b"\0")))
        elif directive != ".file" and directive not in HARMLESS_DIRECTIVES:
            raise NotModelled(f"The emulator doesn't model `{statement}`")

    def _simplified(self, name, operands):
        """The instructions that do the work of one, each as a name and slots. Packed ones go by halves."""
        operation, _, kind = name.rpartition(".")
        if name in ("bra", "bra.uni"):
            return [(name, *operands)]
        if name in ("mov.b32", "mov.b64") and any(isinstance(each, list) for each in operands):
            return self._packing(name, *operands)
        if operation.startswith("setp") and kind in ("f16x2", "bf16x2"):
            low, high, x, y = self._flat([*operands[0].split("|"), *operands[1:]])
            upper = self._new_slot("upper halves", POISON)
            shifts = [("shr.u32", upper + index, source, self._slot("16")) for index, source in enumerate((x, y))]
            return [(name[:-2], low, x, y), *shifts, (name[:-2], high, upper, upper + 1)]
        slots = self._flat(operands)
        if kind == "f32x2" and not operation.startswith("cvt"):
            return [(name[:-2], *(slot + half for slot in slots)) for half in (0, 1)]
        if not name.startswith("ld."):
            return [(name, *slots)]
        # A load may fill a register that is wider than its type.
        targets = operands[0] if isinstance(operands[0], list) else operands[:1]
        extend = "cvt.s64.s32" if kind[0] == "s" else "cvt.u64.u32"
        extensions = [(extend, *self._flat([each] * 2)) for each in targets if self._bits(each) == 64 > int(kind[1:])]
        if operation == "ld.param" and slots[2] == 0:
            return [(f"mov.{kind}", *slots[:2]), *extensions]
        return [(name, *slots), *extensions]

    def _packing(self, name, target, source):
        parts = target if isinstance(target, list) else source
        whole, slots = self._slot(source if parts is target else target), [self._slot(part) for part in parts]
        bits = int(name[-2:]) // len(parts)
        if parts is target:
            places = [(whole + index * bits // 32, self._slot(str(index * bits % 32))) for index in range(len(parts))]
            return [("shr.u32", slot, *place) for slot, place in zip(slots, places, strict=True)]
        if bits == 32:
            return [("mov.b32", whole + half, slots[half]) for half in (0, 1)]
        if bits == 16:
            pairs = zip(slots[::2], slots[1::2], strict=True)
            return [("prmt.b32", whole + half, *pair, self._slot("0x5410")) for half, pair in enumerate(pairs)]
        raise NotModelled(f"The emulator doesn't model `{name}` from {len(parts)} parts")

    def _flat(self, operands):
        slots = []
        for operand in operands:
            if isinstance(operand, tuple):
                slots += self._slot(operand[0]), operand[1]
            else:
                slots += map(self._slot, operand if isinstance(operand, list) else [operand])
        return slots

    def _bits(self, register):
        return self._register_bits.get(register) or self._register_bits.get(register.rstrip("0123456789"))

    def _slot(self, name):
        if name in self._slots:
            return self._slots[name]
        if name[0] in "-0123456789":
            is_float = name[:2].lower() in ("0f", "0d")
            return self._new_slot(name, int(name[2:], 16) if is_float else int(name.rstrip("U"), 0))
        if not (bits := 64 if name == "_" else self._bits(name)):
            raise NotModelled(f"The emulator doesn't model the operand `{name}`")
        self._slots[name] = len(self.initial_slots)
        self.initial_slots += [POISON] * (2 if bits == 64 else 1)
        return self._slots[name]

    def _new_slot(self, name, value):
        """For 64 bits that are known before the kernel runs."""
        self._slots[name] = len(self.initial_slots)
        self.initial_slots += value & 0xFFFFFFFF, value >> 32 & 0xFFFFFFFF
        return self._slots[name]


def _parsed(operand):
    """A list for a vector, a base and an offset for an address, and otherwise the text."""
    if operand[0] == "{":
        return operand[1:-1].replace(",", " ").split()
    if operand[0] == "[":
        base, _, offset = operand[1:-1].replace(" ", "").partition("+")
        return base, int(offset or "0", 0)
    return operand
