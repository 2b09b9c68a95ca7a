"""SIMD vectors for numba, with a lane for each chain.

A node's spins in a block of chains are the bits of one word, so a term's sign in all of them is an
exclusive-or, and the word then serves as the mask of a vector addition. numba's own loop vectoriser can
neither use bits as masks nor keep the sums in registers. LLVM lowers these vectors to whatever the CPU has.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.datamodel.models import PrimitiveModel
from numba.core.imputils import impl_ret_borrowed
from numba.extending import intrinsic, overload, register_model

# The word type of each block width.
WORDS: dict[int, type[np.unsignedinteger]] = {16: np.uint16, 32: np.uint32, 64: np.uint64}
_WIDTHS = {np.iinfo(word).bits: width for width, word in WORDS.items()}
_INDEX = ir.IntType(32)


class Lanes(types.Type):
    """The numba type of a vector of float32."""

    def __init__(self, width: int) -> None:
        self.width = width
        self.vector = ir.VectorType(ir.FloatType(), width)
        super().__init__(f"Lanes({width})")


@register_model(Lanes)
class _LanesModel(PrimitiveModel):
    def __init__(self, manager: Any, lanes: Lanes) -> None:
        super().__init__(manager, lanes, lanes.vector)  # type: ignore[no-untyped-call]


def _operation(define: Callable[..., Any]) -> Callable[..., Any]:
    """Make a compiled operation from a function of types that returns a signature and an emitter."""
    return intrinsic(define)


def _lanes_of(words: Any) -> Lanes:
    return Lanes(_WIDTHS[words.dtype.bitwidth])


def _splat(builder: Any, lanes: Lanes, value: Any) -> Any:
    first = builder.insert_element(lanes.vector(ir.Undefined), value, _INDEX(0))
    return builder.shuffle_vector(first, first, ir.VectorType(_INDEX, lanes.width)(None))


def _address(context: Any, builder: Any, array_type: Any, array: Any, offset: Any) -> Any:
    return builder.gep(context.make_array(array_type)(context, builder, array).data, [offset])


def _load(builder: Any, address: Any, vector: Any) -> Any:
    return builder.load(builder.bitcast(address, vector.as_pointer()), align=4)


def _as_word(builder: Any, flags: Any) -> Any:
    return builder.zext(builder.bitcast(flags, ir.IntType(flags.type.count)), ir.IntType(64))


@_operation
def width_of(_: Any, words: Any) -> Any:
    """The number of chains that these words hold, as a compile-time constant."""
    return types.intp(words), lambda context, *_: context.get_constant(types.intp, _lanes_of(words).width)


@_operation
def first_given(_: Any, preferred: Any, fallback: Any) -> Any:
    """`preferred` unless it is None. The choice is made on types, so the two needn't share one."""
    position = int(isinstance(preferred, types.NoneType))

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return impl_ret_borrowed(context, builder, signature.return_type, arguments[position])

    return (preferred, fallback)[position](preferred, fallback), emit


@_operation
def zeros(_: Any, words: Any) -> Any:
    lanes = _lanes_of(words)
    return lanes(words), lambda *_: lanes.vector(None)


@_operation
def load(_: Any, words: Any, values: Any, offset: Any) -> Any:
    """The lanes from this offset on, in a contiguous float32 array."""
    lanes = _lanes_of(words)

    def emit(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        start = context.cast(builder, arguments[2], offset, types.intp)
        return _load(builder, _address(context, builder, values, arguments[1], start), lanes.vector)

    return lanes(words, values, offset), emit


@_operation
def fetch(_: Any, words: Any, table: Any, row: Any) -> Any:
    """A row of a contiguous float32 table: `(rows, lanes)`, or `(rows,)` for values that all lanes share."""
    lanes = _lanes_of(words)

    def emit(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        offset = context.cast(builder, arguments[2], row, types.intp)
        if table.ndim == 1:
            return _splat(builder, lanes, builder.load(_address(context, builder, table, arguments[1], offset)))
        offset = builder.mul(offset, cgutils.intp_t(lanes.width))
        return _load(builder, _address(context, builder, table, arguments[1], offset), lanes.vector)

    return lanes(words, table, row), emit


@_operation
def gather(_: Any, words: Any, values: Any, positions: Any, row: Any) -> Any:
    """The float32 values at a row of a contiguous table of positions, `(rows, lanes)`."""
    lanes = _lanes_of(words)

    def emit(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        first = builder.mul(context.cast(builder, arguments[3], row, types.intp), cgutils.intp_t(lanes.width))
        result = lanes.vector(ir.Undefined)
        for lane in range(lanes.width):
            entry = _address(context, builder, positions, arguments[2], builder.add(first, cgutils.intp_t(lane)))
            position = context.cast(builder, builder.load(entry), positions.dtype, types.intp)
            value = builder.load(_address(context, builder, values, arguments[1], position))
            result = builder.insert_element(result, value, _INDEX(lane))
        return result

    return lanes(words, values, positions, row), emit


@_operation
def store(_: Any, target: Any, offset: Any, values: Lanes) -> Any:
    """The inverse of `load`."""

    def emit(context: Any, builder: Any, _: Any, arguments: Any) -> None:
        start = context.cast(builder, arguments[1], offset, types.intp)
        address = _address(context, builder, target, arguments[0], start)
        builder.store(arguments[2], builder.bitcast(address, values.vector.as_pointer()), align=4)

    return types.none(target, offset, values), emit


@_operation
def where(_: Any, word: Any, chosen: Lanes, otherwise: Lanes) -> Any:
    """`chosen` in the lanes whose bit is set."""

    def emit(_context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        bits = builder.trunc(arguments[0], ir.IntType(chosen.width))
        return builder.select(builder.bitcast(bits, ir.VectorType(ir.IntType(1), chosen.width)), *arguments[1:])

    return chosen(word, chosen, otherwise), emit


@_operation
def exceeds(_: Any, left: Lanes, right: Lanes) -> Any:
    """The word whose bits say where `left > right`."""

    def emit(_context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        return _as_word(builder, builder.fcmp_ordered(">", *arguments))

    return types.uint64(left, right), emit


@_operation
def differs(_: Any, left: Lanes, right: Lanes) -> Any:
    """The word whose bits say where the lanes' bits differ, which suits integers that travel as floats."""

    def emit(_context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        integers = (builder.bitcast(argument, ir.VectorType(_INDEX, left.width)) for argument in arguments)
        return _as_word(builder, builder.icmp_unsigned("!=", *integers))

    return types.uint64(left, right), emit


@_operation
def first_lane(_: Any, word: Any) -> Any:
    """The position of a word's lowest set bit."""
    return word(word), lambda _, builder, __, arguments: builder.cttz(arguments[0], cgutils.true_bit)


@_operation
def magnitude(_: Any, values: Lanes) -> Any:
    def emit(_context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        signature = ir.FunctionType(values.vector, [values.vector])
        absolute = cgutils.get_or_insert_function(builder.module, signature, f"llvm.fabs.v{values.width}f32")
        return builder.call(absolute, arguments)

    return values(values), emit


def _define_arithmetic(symbol: Callable[..., Any], instruction: str) -> None:
    @_operation
    def apply(_: Any, left: Lanes, right: Lanes) -> Any:
        return left(left, right), lambda _, builder, __, arguments: getattr(builder, instruction)(*arguments)

    @overload(symbol, jit_options={"forceinline": True})
    def implement(left: Any, right: Any) -> Any:
        def combine(left: Any, right: Any) -> Any:
            return apply(left, right)

        return combine if isinstance(left, Lanes) and left == right else None


_define_arithmetic(operator.add, "fadd")
_define_arithmetic(operator.sub, "fsub")
_define_arithmetic(operator.mul, "fmul")
