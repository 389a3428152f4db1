"""Vectors of 16 lanes for numba, with Python's operators. Scalars broadcast.

A lane is one row of the weight matrix. Explicit vectors keep sums in registers and give every row the
same instructions, which the auto-vectoriser promises neither of. LLVM fits them to the CPU at hand.
Nothing here checks bounds.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

LANES = 16

Vector: TypeAlias = Any  # For annotations: vectors exist only in compiled code.


class VectorType(types.Type):
    def __init__(self, scalar: Any, element: Any) -> None:
        self.scalar = scalar
        self.llvm = ir.VectorType(element, LANES)
        super().__init__(name=f"{scalar}x{LANES}")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: VectorType) -> None:
        super().__init__(manager, vector, vector.llvm)


_FLOATS = VectorType(types.float32, ir.FloatType())
_INTS = VectorType(types.int32, ir.IntType(32))
_MASK = VectorType(types.boolean, ir.IntType(1))


def _shuffle(builder: Any, first: Any, second: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.Constant(_INTS.llvm, lanes))


def _broadcast(context: Any, builder: Any, value: Any, source: Any, vector: VectorType) -> Any:
    if isinstance(source, VectorType):
        return value
    scalar = context.cast(builder, value, source, vector.scalar)
    first_lane = builder.insert_element(ir.Constant(vector.llvm, None), scalar, cgutils.int32_t(0))
    return _shuffle(builder, first_lane, first_lane, [0] * LANES)


def _lowering(emit: Callable[..., Any], vector: VectorType) -> Callable[..., Any]:
    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        operands = zip(args, signature.args, strict=True)
        return emit(builder, *(_broadcast(context, builder, *operand, vector) for operand in operands))

    return lower


def _operator(function: Any, vector: VectorType, result: VectorType, emit: Callable[..., Any]) -> None:
    def typer(left: Any, right: Any) -> VectorType | None:
        return result if vector in (left, right) else None

    type_callable(function)(lambda context: typer)
    for operands in ((vector, vector), (vector, types.Number), (types.Number, vector)):
        lower_builtin(function, *operands)(_lowering(emit, vector))


def _function(vector: VectorType, result: VectorType, emit: Callable[..., Any]) -> Any:
    """Return a function for kernels to call. Its scalar arguments are broadcast to `vector`."""

    def typer(typing: Any, *operands: Any) -> Any:
        def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            values = cgutils.unpack_tuple(builder, args[0])
            return _lowering(emit, vector)(context, builder, result(*operands), values)

        return result(types.StarArgTuple.from_types(operands)), lower

    return intrinsic(typer)


def _conversion(source: VectorType, result: VectorType, instruction: Callable[..., Any]) -> Any:
    return _function(source, result, lambda builder, lanes: instruction(builder, lanes, result.llvm))


def _llvm(name: str) -> Callable[..., Any]:
    def emit(builder: Any, *operands: Any) -> Any:
        signature = ir.FunctionType(_FLOATS.llvm, [_FLOATS.llvm] * len(operands))
        function = cgutils.get_or_insert_function(builder.module, signature, f"llvm.{name}.v{LANES}f32")
        return builder.call(function, operands)

    return emit


def _pick(comparison: str) -> Callable[..., Any]:
    return lambda builder, a, b: builder.select(builder.fcmp_ordered(comparison, a, b), a, b)


_operator(operator.add, _FLOATS, _FLOATS, ir.IRBuilder.fadd)
_operator(operator.sub, _FLOATS, _FLOATS, ir.IRBuilder.fsub)
_operator(operator.mul, _FLOATS, _FLOATS, ir.IRBuilder.fmul)
_operator(operator.truediv, _FLOATS, _FLOATS, ir.IRBuilder.fdiv)
_operator(operator.lt, _FLOATS, _MASK, lambda builder, a, b: builder.fcmp_ordered("<", a, b))
_operator(operator.gt, _FLOATS, _MASK, lambda builder, a, b: builder.fcmp_ordered(">", a, b))
_operator(operator.and_, _INTS, _INTS, ir.IRBuilder.and_)
_operator(operator.add, _INTS, _INTS, ir.IRBuilder.add)
_operator(operator.or_, _INTS, _INTS, ir.IRBuilder.or_)
_operator(operator.lshift, _INTS, _INTS, ir.IRBuilder.shl)
_operator(operator.rshift, _INTS, _INTS, ir.IRBuilder.lshr)

splat = _function(_FLOATS, _FLOATS, lambda builder, lanes: lanes)
minimum = _function(_FLOATS, _FLOATS, _pick("<"))
maximum = _function(_FLOATS, _FLOATS, _pick(">"))
where = _function(_FLOATS, _FLOATS, ir.IRBuilder.select)  # (mask, a, b)
magnitude = _function(_FLOATS, _FLOATS, _llvm("fabs"))
square_root = _function(_FLOATS, _FLOATS, _llvm("sqrt"))
round_even = _function(_FLOATS, _FLOATS, _llvm("rint"))
multiply_add = _function(_FLOATS, _FLOATS, _llvm("fmuladd"))  # a * b + c
to_ints = _conversion(_FLOATS, _INTS, ir.IRBuilder.fptosi)
to_floats = _conversion(_INTS, _FLOATS, ir.IRBuilder.sitofp)
to_bits = _conversion(_FLOATS, _INTS, ir.IRBuilder.bitcast)
from_bits = _conversion(_INTS, _FLOATS, ir.IRBuilder.bitcast)


def table_of_eight(entries: Sequence[float]) -> Any:
    """Return a function from indices to entries. Eight fit an AVX2 register, so it is one permutation."""

    def emit(builder: Any, indices: Any) -> Any:
        table, found = ir.VectorType(ir.FloatType(), 8)(list(map(float, entries))), _FLOATS.llvm(None)
        for lane in map(cgutils.int32_t, range(LANES)):
            entry = builder.extract_element(table, builder.extract_element(indices, lane))
            found = builder.insert_element(found, entry, lane)
        return found

    return _function(_INTS, _FLOATS, emit)


def _address(context: Any, builder: Any, array_type: Any, array: Any, row: Any, column: Any) -> Any:
    """Point at the 16 elements from array[row, column] on."""
    view = context.make_array(array_type)(context, builder, array)
    element = cgutils.get_item_pointer(context, builder, array_type, view, [row, column])
    lanes = ir.VectorType(context.get_data_type(array_type.dtype), LANES)
    return builder.bitcast(element, lanes.as_pointer())


def _tile_row(context: Any, builder: Any, tile_type: Any, tile: Any, row: Any) -> Any:
    view = context.make_array(tile_type)(context, builder, tile)
    lanes = ir.VectorType(context.get_data_type(tile_type.dtype), LANES)
    return builder.gep(builder.bitcast(view.data, lanes.as_pointer()), [row])


@intrinsic
def load(typing: Any, tile: Any, row: Any) -> Any:
    """Return tile[row] of a contiguous [n, LANES] array. Narrow unsigned integers widen to int32."""
    vector = _FLOATS if tile.dtype == types.float32 else _INTS

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        lanes = builder.load(_tile_row(context, builder, tile, *args), align=1)
        return lanes if vector is _FLOATS else builder.zext(lanes, vector.llvm)

    return vector(tile, types.intp), lower


@intrinsic
def load_at(typing: Any, tile: Any, offset: Any) -> Any:
    """Return the row that starts so many bytes into a float32 tile. It saves `load`'s multiplication."""

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        data = context.make_array(tile)(context, builder, args[0]).data
        address = builder.gep(builder.bitcast(data, cgutils.voidptr_t), [args[1]])
        return builder.load(builder.bitcast(address, _FLOATS.llvm.as_pointer()), align=1)

    return _FLOATS(tile, types.intp), lower


@intrinsic
def store(typing: Any, tile: Any, row: Any, value: Any) -> Any:
    """Set tile[row] of a contiguous [n, LANES] array. Integers keep their low bits."""

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address = _tile_row(context, builder, tile, args[0], args[1])
        lanes = args[2] if value == _FLOATS else builder.trunc(args[2], address.type.pointee)
        builder.store(lanes, address, align=1)

    return types.void(tile, types.intp, value), lower


@intrinsic
def look_up(typing: Any, table: Any, indices: Any) -> Any:
    """Return table[index] in each lane, of a contiguous float32 [n]."""

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        data, found = context.make_array(table)(context, builder, args[0]).data, _FLOATS.llvm(None)
        for lane in map(cgutils.int32_t, range(LANES)):
            index = builder.zext(builder.extract_element(args[1], lane), cgutils.intp_t)
            found = builder.insert_element(found, builder.load(builder.gep(data, [index])), lane)
        return found

    return _FLOATS(table, _INTS), lower


@intrinsic
def transpose(typing: Any, source: Any, source_corner: Any, target: Any, target_corner: Any) -> Any:
    """Copy a 16 by 16 square between contiguous 2-D arrays, transposed. A corner is (row, column)."""
    corner = types.UniTuple(types.intp, 2)
    half = LANES // 2
    zipped = [lane for index in range(half) for lane in (index, LANES + index)]

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> None:
        def addresses(array_type: Any, array: Any, position: Any) -> list[Any]:
            top, left = cgutils.unpack_tuple(builder, position)
            rows = [builder.add(top, top.type(index)) for index in range(LANES)]
            return [_address(context, builder, array_type, array, row, left) for row in rows]

        rows = [builder.load(address, align=1) for address in addresses(source, *args[:2])]
        for _ in range(half.bit_length()):  # log2(LANES) perfect shuffles make a transpose.
            rows = [
                _shuffle(builder, rows[index], rows[index + half], [lane + start for lane in zipped])
                for index in range(half)
                for start in (0, half)
            ]
        for row, address in zip(rows, addresses(target, *args[2:]), strict=True):
            builder.store(row, address, align=1)

    return types.void(source, corner, target, corner), lower
