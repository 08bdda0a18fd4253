"""Vector casts between float32, float16 and int8, by the rules in docs/layouts.md."""

from llvmlite import ir

from dlarun.layout.cpu.emitter import F32, I8, I16, I32, Emitter, Value, filled, like
from dlarun.layout.cpu.targets import ARM_BASELINE, AVX2, ORIN, X86_BASELINE, Target

# The instruction that rounds floats to the nearest integers, ties to even, and how many it takes.
ROUNDING = {
    ORIN: ("llvm.aarch64.neon.fcvtns.v4i32.v4f32", 4),
    ARM_BASELINE: ("llvm.aarch64.neon.fcvtns.v4i32.v4f32", 4),
    AVX2: ("llvm.x86.avx.cvt.ps2dq.256", 8),
    X86_BASELINE: ("llvm.x86.sse2.cvtps2dq", 4),
}
MIN_COUNT = 8
# Floats near this are whole numbers, so adding it rounds, and leaves the integer in the low bits.
ROUNDING_SHIFT = 1.5 * 2**23
# Well above the relative error of a reciprocal and of a quotient, which is 2**-24 each.
SLACK = 2.0**-21


class Casts:
    """Vectors hold a power of two of elements, MIN_COUNT or more. `scale` is a vector of one float."""

    def __init__(self, emitter: Emitter, target: Target, scale: Value) -> None:
        self.emit, self.ops, self.target, self.scale = emitter, emitter.ops, target, scale
        self.inverses = [self.ops.fdiv(filled(scale, 1 + slack), scale) for slack in (-SLACK, SLACK)]

    def cast(self, vector: Value, source: str, target: str) -> Value:
        return vector if source == target else self._from_float(self._to_float(vector, source), target)

    def spread(self, number: Value, vector: Value) -> Value:
        return self.emit.pick([0] * vector.type.count, number)

    def _to_float(self, vector: Value, source: str) -> Value:
        ops, floats = self.ops, like(vector, F32)
        if source == "float32":
            return vector
        if source == "uint8":
            return ops.sitofp(ops.zext(vector, like(vector, I32)), floats)
        if source == "int8":
            return ops.fmul(ops.sitofp(vector, floats), self.spread(self.scale, vector))
        if self.target == X86_BASELINE:
            return self._widen_by_bits(vector)
        return ops.fpext(ops.bitcast(vector, like(vector, ir.HalfType())), floats)

    def _from_float(self, vector: Value, target: str) -> Value:
        if target == "float32":
            return vector
        if target == "int8":
            return self._bracket(vector) if self.target == AVX2 else self._divide(vector)
        if self.target == X86_BASELINE:
            return self._narrow_by_bits(vector)
        return self.ops.bitcast(self.ops.fptrunc(vector, like(vector, ir.HalfType())), like(vector, I16))

    def _bracket(self, vector: Value) -> Value:
        """Faster than dividing: if products on both sides of the quotient round alike, so does it.

        The two differ near a tie, and for values that are huge or not finite. Only then does it divide.
        """
        emit, ops, count = self.emit, self.ops, vector.type.count
        shift = filled(vector, ROUNDING_SHIFT)
        low, high = (
            emit.call(f"llvm.fma.v{count}f32", vector.type, vector, self.spread(inverse, vector), shift)
            for inverse in self.inverses
        )
        integers = like(vector, I32)
        steps = self._saturate(ops.sub(ops.bitcast(low, integers), ops.bitcast(shift, integers)))
        gaps = emit.call(
            f"llvm.vector.reduce.or.v{count}i32", I32, ops.bitcast(ops.fsub(low, high), integers)
        )
        certain = ops.block
        with ops.if_then(ops.icmp_unsigned("!=", gaps, I32(0)), likely=False):
            divided, doubtful = self._divide(vector), ops.block
        result = ops.phi(steps.type)
        result.add_incoming(steps, certain)
        result.add_incoming(divided, doubtful)
        return result

    def _divide(self, vector: Value) -> Value:
        ops = self.ops
        steps = ops.fdiv(vector, self.spread(self.scale, vector))
        if self.target.machine == "x86_64":
            # x86 turns NaN and overflow into the least integer. Arm gives 0 and saturates, as wanted.
            top = filled(steps, 127.0)
            capped = ops.select(ops.fcmp_ordered("<", steps, top), steps, top)
            steps = ops.select(ops.fcmp_ordered("ord", steps, steps), capped, filled(steps, 0.0))
        name, count = ROUNDING[self.target]
        parts = [self.emit.call(name, like(part, I32), part) for part in self.emit.split(steps, count)]
        return self._saturate(self.emit.join(parts))

    def _saturate(self, vector: Value) -> Value:
        """int32 to int8, in the two steps that LLVM recognises as saturating narrows."""
        for element in (I16, I8):
            limit = 1 << (element.width - 1)
            for bound, comparison in ((limit - 1, "<"), (-limit, ">")):
                vector = self._choose(vector, comparison, bound, vector, filled(vector, bound))
            vector = self.ops.trunc(vector, like(vector, element))
        return vector

    def _narrow_by_bits(self, vector: Value) -> Value:
        """float32 to float16 where there is no instruction for it."""
        ops, integers = self.ops, like(vector, I32)
        bits = ops.bitcast(vector, integers)
        size = self._with("and_", bits, 0x7FFFFFFF)
        kept = self._with("lshr", size, 13)
        # Move the exponent's bias from 127 to 15, and add just under a half, or a half to an odd result.
        biased = self._with("add", size, 0xFFF - (112 << 23))
        normal = self._with("lshr", ops.add(biased, self._with("and_", kept, 1)), 13)
        # Floats near 0.5 are as far apart as subnormal halves, so this sum does the rounding.
        near_half = ops.bitcast(self._with("fadd", ops.bitcast(size, vector.type), 0.5), integers)
        half = self._choose(size, "<", 113 << 23, self._with("sub", near_half, 126 << 23), normal)
        half = self._choose(size, "<", 143 << 23, half, filled(half, 0x7C00))
        nan = self._with("or_", self._with("and_", kept, 0x3FF), 0x7E00)
        half = self._choose(size, ">", 255 << 23, nan, half)
        sign = self._with("and_", self._with("lshr", bits, 16), 0x8000)
        return ops.trunc(ops.or_(half, sign), like(vector, I16))

    def _widen_by_bits(self, vector: Value) -> Value:
        """float16 to float32 where there is no instruction for it."""
        ops, floats = self.ops, like(vector, F32)
        bits = ops.zext(vector, like(vector, I32))
        size = self._with("and_", bits, 0x7FFF)
        moved = self._with("shl", size, 13)
        subnormal = ops.bitcast(self._with("fmul", ops.sitofp(size, floats), 2.0**-24), bits.type)
        single = self._choose(size, "<", 0x400, subnormal, self._with("add", moved, 112 << 23))
        single = self._choose(size, "==", 0x7C00, filled(size, 0x7F800000), single)
        single = self._choose(size, ">", 0x7C00, self._with("or_", moved, 0x7FC00000), single)
        sign = self._with("shl", self._with("and_", bits, 0x8000), 16)
        return ops.bitcast(ops.or_(single, sign), floats)

    def _with(self, operation: str, vector: Value, number: float) -> Value:
        return getattr(self.ops, operation)(vector, filled(vector, number))

    def _choose(self, vector: Value, comparison: str, number: int, then: Value, otherwise: Value) -> Value:
        return self.ops.select(
            self.ops.icmp_signed(comparison, vector, filled(vector, number)), then, otherwise
        )
