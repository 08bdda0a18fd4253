"""Writes the LLVM IR of one conversion, with every size a constant.

The kernel walks the device buffer once, in address order. Where channels interleave, a block of pixels
passes through a scratch area small enough for the first-level cache: it is converted channel by channel
on the host's side, and transposed in the narrow device type on the other.
"""

from collections.abc import Iterator
from functools import partial

from llvmlite import ir

from dlarun.layout.conversion import GAINS, MEANS, SCALE, Conversion
from dlarun.layout.cpu.casts import MIN_COUNT, Casts
from dlarun.layout.cpu.emitter import I8, I64, ITEMSIZES, Emitter, Value
from dlarun.layout.cpu.targets import Target

STEP = 32  # elements converted at a time
REGISTER = 16  # bytes within which NEON, SSE and AVX2 all interleave in one instruction
LINE = 64
BLOCK = 256  # pixels in the scratch area
PREFETCH = 2048  # bytes ahead in a single stream
PREFETCH_PLANES = 2  # channels ahead in a block
# A NumPy array's data pointer follows the object header.
DATA_OFFSET = object.__basicsize__


def kernel_ir(conversion: Conversion, target: Target) -> str:
    """A function of three NumPy array objects: the factors, the device buffer and the host array."""
    return _Kernel(conversion, target).write()


class _Kernel:
    def __init__(self, conversion: Conversion, target: Target) -> None:
        self.job, self.g = conversion, conversion.geometry
        self.emit = emit = Emitter(3, target.vector_bytes)
        factors, self.device, self.host = (emit.read_pointer(emit.at(a, DATA_OFFSET)) for a in emit.arguments)

        def factor(position: int) -> Value:
            return emit.read(emit.at(factors, position, 4), "float32", 1)

        self.casts = Casts(emit, target, factor(SCALE))
        self.levels = [(factor(MEANS + c), factor(GAINS + c)) for c in range(len(conversion.image))]
        g, size = self.g, ITEMSIZES[conversion.host]
        # Host strides in bytes. An image's channels lie together, and are told apart after loading.
        self.pixel = size * (g.c if conversion.image else 1)
        self.plane = 0 if conversion.image else g.h * g.w * size
        self.item = g.c * g.h * g.w * size
        # Arm cores stream whole lines out without reading them first, unless they were prefetched.
        self.ahead = 0 if target.machine == "aarch64" and not conversion.packs else PREFETCH
        # x86 widens eight elements as it loads them. Arm's buffers may be uncached, so it loads all it can.
        self.widening = MIN_COUNT * g.itemsize if target.machine == "x86_64" else REGISTER
        self.pitch = BLOCK * g.itemsize
        self.scratch = emit.scratch(g.lanes * self.pitch) if g.lanes > 1 else None

    def write(self) -> str:
        emit, g = self.emit, self.g
        for n in emit.repeat(g.n):
            host, item = emit.at(self.host, n, self.item), emit.at(self.device, n, g.batch)
            for first, channels in self._groups():
                planes, surface = (
                    emit.at(host, first, self.plane),
                    emit.at(item, self._group(first), g.surface),
                )
                for h in emit.repeat(g.h):
                    row = emit.at(surface, h, g.row)
                    done = self._row(emit.at(planes, h, g.w * self.pixel), row, first, channels)
                    self._pad(row, done, g.row)
                self._pad(surface, g.h * g.row, g.surface)
            self._pad(item, g.groups * g.surface, g.batch)
        self._pad(self.device, g.n * g.batch, g.nbytes)
        return emit.finish()

    def _groups(self) -> Iterator[tuple[Value, int]]:
        """The first channel and the channel count of each surface. An image's are written out one by one."""
        g = self.g
        if self.job.image:
            return ((first, min(g.lanes, g.c)) for first in range(0, g.c, g.lanes))
        return self.emit.pieces(g.c, g.lanes)

    def _group(self, first: Value) -> Value:
        lanes = self.g.lanes
        return first // lanes if isinstance(first, int) else self.emit.ops.udiv(first, first.type(lanes))

    def _row(self, host: Value, device: Value, first: Value, channels: int) -> int:
        """Returns how many of the row's bytes it covers."""
        emit, g = self.emit, self.g
        if g.lanes == 1:
            return self._run(host, device, g.w, g.row // g.itemsize, first, self.ahead) * g.itemsize
        for start, count in emit.pieces(g.w, BLOCK):
            stages = [
                partial(self._convert_block, emit.at(host, start, self.pixel)),
                partial(self._transpose_block, emit.at(device, start, g.lanes * g.itemsize)),
            ]
            for stage in stages if self.job.packs else reversed(stages):
                stage(count, channels)
        return g.w * g.lanes * g.itemsize

    def _convert_block(self, host: Value, count: int, channels: int) -> None:
        emit = self.emit
        for lane in range(channels) if self.job.image else emit.repeat(channels):
            here, there = emit.at(host, lane, self.plane), emit.at(self.scratch, lane, self.pitch)
            self._run(here, there, count, BLOCK, lane, self._coming(lane, channels))

    def _coming(self, lane: Value, channels: int) -> Value:
        """The distance to the run that is worth prefetching. Hardware follows too few streams to find it."""
        next_block, ops = BLOCK * self.pixel, self.emit.ops
        if self.job.image or channels <= 2 * PREFETCH_PLANES:
            return next_block
        later = PREFETCH_PLANES * self.plane
        wraps = ops.icmp_unsigned(">=", lane, I64(channels - PREFETCH_PLANES))
        return ops.select(wraps, I64(later - channels * self.plane + next_block), I64(later))

    def _run(self, host: Value, narrow: Value, count: int, room: int, channel: Value, ahead: Value) -> int:
        """Convert `count` elements of one channel. Returns how many it covers of the `room` at `narrow`."""
        emit, job = self.emit, self.job
        covered = 0
        for start, length in emit.pieces(count, STEP):
            here, there = emit.at(host, start, self.pixel), emit.at(narrow, start, self.g.itemsize)
            width = max(MIN_COUNT, 1 << (length - 1).bit_length())
            # The last piece reaches into the padding, so that the device sees one whole access.
            spare = min(width - length, room - count)
            covered = count + spare
            for offset in range(0, length * self.pixel, LINE) if ahead else ():
                emit.prefetch(emit.at(emit.at(here, ahead), offset), write=not job.packs)
            if job.packs:
                vector = self._load_converted(here, length, width, channel)
                emit.write(there, emit.resize(vector, length + spare, length))
            else:
                vector = emit.read_once(there, job.device, length + spare, self.widening)
                vector = emit.resize(vector, width)
                emit.write(here, emit.resize(self.casts.cast(vector, job.device, job.host), length))
        return covered

    def _load_converted(self, host: Value, length: int, width: int, channel: Value) -> Value:
        emit, job, casts = self.emit, self.job, self.casts
        if not job.image:
            return casts.cast(emit.resize(emit.read(host, job.host, length), width), job.host, job.device)
        pixels = emit.resize(emit.read(host, job.host, length * self.pixel), width * self.pixel)
        values = emit.pick(range(job.image[channel], width * self.pixel, self.pixel), pixels)
        mean, gain = (casts.spread(number, values) for number in self.levels[channel])
        values = emit.ops.fmul(emit.ops.fsub(casts.cast(values, job.host, "float32"), mean), gain)
        return casts.cast(values, "float32", job.device)

    def _transpose_block(self, device: Value, count: int, channels: int) -> None:
        """A tile is two squares, or two strips of four channels, so that AVX2 does both at once."""
        emit, g = self.emit, self.g
        side = REGISTER // g.itemsize
        strips = g.lanes < side
        tile = self._pack_tile if self.job.packs else self._unpack_tile
        for start, length in emit.pieces(count, 2 * side if strips else side):
            planar = emit.at(self.scratch, start, g.itemsize)
            rows = [emit.at(planar, lane, self.pitch) for lane in range(channels)]
            first = emit.at(device, start, g.lanes * g.itemsize)
            size = length * g.lanes
            spans = [
                (emit.at(first, at, g.itemsize), min(2 * side, size - at)) for at in range(0, size, 2 * side)
            ]
            tile(rows, spans, side, strips)

    def _pack_tile(self, rows: list[Value], spans: list[tuple[Value, int]], side: int, strips: bool) -> None:
        emit, dtype = self.emit, self.job.device
        vectors = [emit.read(row, dtype, 2 * side if strips else side) for row in rows]
        vectors += [vectors[0].type(None)] * (self.g.lanes - len(rows))
        if not strips:
            vectors = [emit.join(vectors[lane::side]) for lane in range(side)]
        vectors = self._riffle(vectors, len(vectors))
        if strips:
            halves = [emit.split(vector, side)[half] for half in (0, 1) for vector in vectors]
            vectors = [emit.join(halves[at : at + 2]) for at in range(0, len(halves), 2)]
        for (pointer, length), vector in zip(spans, vectors, strict=False):
            emit.write(pointer, emit.resize(vector, length))

    def _unpack_tile(
        self, rows: list[Value], spans: list[tuple[Value, int]], side: int, strips: bool
    ) -> None:
        emit, dtype, count = self.emit, self.job.device, min(side, self.g.lanes)
        vectors = [emit.resize(emit.read_once(at, dtype, length), 2 * side) for at, length in spans]
        vectors += [vectors[0].type(None)] * (count - len(spans))
        if strips:
            halves = [half for vector in vectors for half in emit.split(vector, side)]
            vectors = [emit.join(halves[at::count]) for at in range(count)]
        vectors = self._riffle(vectors, side)
        if not strips:
            vectors = [emit.split(vector, side)[half] for half in (0, 1) for vector in vectors]
        for pointer, vector in zip(rows, vectors, strict=False):
            emit.write(pointer, vector)

    def _riffle(self, vectors: list[Value], ways: int) -> list[Value]:
        """Transpose `ways` equal rows, laid end to end in the vectors' low halves; the high halves likewise.

        A perfect shuffle rotates the bits of each element's position by one, and log2(ways) of them bring
        the row's bits to the bottom.
        """
        size, middle = vectors[0].type.count, len(vectors) // 2
        side = size // 2
        low = [half + i // 2 + i % 2 * size for half in (0, side) for i in range(side)]
        high = [index + side // 2 for index in low]
        for _ in range(ways.bit_length() - 1):
            pairs = zip(vectors[:middle], vectors[middle:], strict=True)
            vectors = [self.emit.pick(mask, *pair) for pair in pairs for mask in (low, high)]
        return vectors

    def _pad(self, device: Value, start: int, end: int) -> None:
        if self.job.packs:
            for offset, length in self.emit.pieces(end - start, LINE):
                zeros = ir.VectorType(I8, length)(None)
                self.emit.write(self.emit.at(self.emit.at(device, start), offset), zeros)
