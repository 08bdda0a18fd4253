"""A small vocabulary of loops and vectors over llvmlite's IR builder."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

from llvmlite import ir

Value: TypeAlias = Any

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F32 = ir.FloatType()
POINTER = I8.as_pointer()
# A float16 travels as its bits, which every processor can move.
ELEMENTS = {"float32": F32, "float16": I16, "int8": I8, "uint8": I8}
ITEMSIZES = {"float32": 4, "float16": 2, "int8": 1, "uint8": 1}
ENTRY = "convert"


class Emitter:
    """Writes the function `ENTRY`, which takes pointers and returns nothing. `ops` is the IR builder."""

    def __init__(self, pointers: int, vector_bytes: int) -> None:
        self.vector_bytes = vector_bytes
        self.module = ir.Module()
        function = ir.Function(self.module, ir.FunctionType(ir.VoidType(), [POINTER] * pointers), ENTRY)
        function.attributes.add("nounwind")
        self.arguments = function.args
        self.ops = ir.IRBuilder(function.append_basic_block())

    def finish(self) -> str:
        """The IR. Ordered accesses are volatile, so the compiler neither moves nor repeats them."""
        self.ops.ret_void()
        return re.sub(r'\b(load|store) (?=.*%"ordered)', r"\1 volatile ", str(self.module))

    def repeat(self, count: int) -> Iterator[Value]:
        """Yields once, with the index of a loop whose body the caller then writes; never for a count of 0."""
        if count == 1:
            yield 0
        elif count > 1:
            with self._loop(count) as index:
                yield index

    def pieces(self, total: int, size: int) -> Iterator[tuple[Value, int]]:
        """(start, length) in a loop over the whole pieces of `total`, and then for what remains."""
        whole, rest = divmod(total, size)
        for index in self.repeat(whole):
            yield self.times(index, size), size
        if rest:
            yield total - rest, rest

    def times(self, value: Value, factor: int) -> Value:
        return value * factor if isinstance(value, int) else self.ops.mul(value, I64(factor))

    def at(self, pointer: Value, index: Value, stride: int = 1) -> Value:
        offset = self.times(index, stride)
        return self.ops.gep(pointer, [I64(offset) if isinstance(offset, int) else offset])

    def read(self, pointer: Value, dtype: str, count: int, ordered: bool = False) -> Value:
        return self.ops.load(self._typed(pointer, ir.VectorType(ELEMENTS[dtype], count), ordered), align=1)

    def read_once(self, pointer: Value, dtype: str, count: int, access: int = 0) -> Value:
        """Read in address order, a register or `access` bytes at a time."""
        size = ITEMSIZES[dtype]
        step = (access or self.vector_bytes) // size if count & (count - 1) == 0 else count
        starts = range(0, count, step)
        return self.join(
            [self.read(self.at(pointer, at, size), dtype, min(step, count), True) for at in starts]
        )

    def write(self, pointer: Value, vector: Value) -> None:
        """Write in address order."""
        size = 4 if vector.type.element == F32 else vector.type.element.width // 8
        for number, part in enumerate(self.split(vector, self.vector_bytes // size)):
            place = self.at(pointer, number, self.vector_bytes)
            self.ops.store(part, self._typed(place, part.type, True), align=1)

    def read_pointer(self, pointer: Value) -> Value:
        return self.ops.load(self._typed(pointer, POINTER, False))

    def scratch(self, nbytes: int) -> Value:
        """Stack memory. Ask for it before any loop."""
        memory = self.ops.alloca(ir.ArrayType(I8, nbytes))
        memory.align = 64
        return self.ops.bitcast(memory, POINTER)

    def prefetch(self, pointer: Value, write: bool) -> None:
        self.call("llvm.prefetch.p0i8", ir.VoidType(), pointer, I32(int(write)), I32(3), I32(1))

    def call(self, name: str, result: Any, *values: Value) -> Value:
        signature = ir.FunctionType(result, [value.type for value in values])
        function = self.module.globals.get(name) or ir.Function(self.module, signature, name)
        return self.ops.call(function, values)

    def pick(self, indices: Iterable[int], first: Value, second: Value = None) -> Value:
        """Elements of `first` followed by `second`, which is zeros unless given."""
        mask = list(indices)
        if second is None and mask == list(range(first.type.count)):
            return first
        second = first.type(None) if second is None else second
        return self.ops.shuffle_vector(first, second, ir.VectorType(I32, len(mask))(mask))

    def resize(self, vector: Value, count: int, keep: int | None = None) -> Value:
        """The first `keep` elements (by default all that fit), then zeros up to `count`."""
        size = vector.type.count
        return self.pick((i if i < (keep or size) else size for i in range(count)), vector)

    def split(self, vector: Value, size: int) -> list[Value]:
        indices = range(vector.type.count)
        return [self.pick(indices[start : start + size], vector) for start in indices[::size]]

    def join(self, vectors: Sequence[Value]) -> Value:
        """One vector from a power of two of equal ones."""
        if len(vectors) == 1:
            return vectors[0]
        low, high = self.join(vectors[: len(vectors) // 2]), self.join(vectors[len(vectors) // 2 :])
        return self.pick(range(2 * low.type.count), low, high)

    def _typed(self, pointer: Value, pointee: Any, ordered: bool) -> Value:
        return self.ops.bitcast(pointer, pointee.as_pointer(), "ordered" if ordered else "")

    @contextmanager
    def _loop(self, count: int) -> Iterator[Value]:
        ops = self.ops
        before, body = ops.block, ops.append_basic_block()
        ops.branch(body)
        ops.position_at_end(body)
        index = ops.phi(I64)
        index.add_incoming(I64(0), before)
        yield index
        following, after = ops.add(index, I64(1)), ops.append_basic_block()
        index.add_incoming(following, ops.block)
        ops.cbranch(ops.icmp_unsigned("!=", following, I64(count)), body, after)
        ops.position_at_end(after)


def like(vector: Value, element: Any) -> Any:
    """The type of a vector as long as this one."""
    return ir.VectorType(element, vector.type.count)


def filled(vector: Value, number: float) -> Value:
    """A constant of this vector's type."""
    return vector.type([number] * vector.type.count)
