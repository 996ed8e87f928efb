"""A Pallas kernel for Hopper GPUs: Σᵢ Gᵢ and Σᵢ Gᵢ² for Gᵢ = aᵢᵀ gᵢ, with no Gᵢ ever written.

A block of three warpgroups makes one 128 × 128 tile of both results. One warpgroup streams the factors into a ring of
shared memory. Each of the other two multiplies out half of the tile, one example at a time, and keeps both sums in
registers.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

_TILE = 128  # rows and columns of the result for each block
_HALF = _TILE // 2  # rows for each warpgroup
_DEPTH = 64  # positions for each stage of the ring
_STAGES = 6
_LOADER = 2  # the number of the warpgroup that loads
_CORES = 132  # of an H100
_MOST_SPLITS = 8
_MOST_STEPS = 32  # stages for each example, which the kernel unrolls
_MOST_ROWS = 2**31 - 1  # the kernel counts rows in int32


def _padded(n: int, multiple: int) -> int:
    return -(-n // multiple) * multiple


def is_worthwhile(left: Any, right: Any) -> bool:
    """Whether the kernel takes these factors, and padding leaves them smaller than the gradients would be."""
    (matrices, examples, positions, m), n = left.shape, right.shape[-1]
    depth = _padded(positions, _DEPTH)
    has_types = left.dtype == right.dtype and left.dtype in (jnp.bfloat16, jnp.float16)
    has_sizes = depth <= _MOST_STEPS * _DEPTH and matrices * examples * depth <= _MOST_ROWS
    return has_types and has_sizes and depth * (_padded(m, _TILE) + _padded(n, _TILE)) <= 2 * m * n


def sum_and_squares(left: Array, right: Array) -> tuple[Array, Array]:
    """For factors [K, B, T, M] and [K, B, T, N] in 16 bits: both sums over the B examples, as float32 [K, M, N]."""
    (matrices, examples, positions, m), n = left.shape, right.shape[-1]

    def rows(x: Array) -> Array:
        x = jnp.pad(x, ((0, 0), (0, 0), (0, -positions % _DEPTH), (0, -x.shape[-1] % _TILE)))
        return x.reshape(-1, x.shape[-1])

    left, right = rows(left), rows(right)
    splits = _splits(matrices * left.shape[1] * right.shape[1] // _TILE**2, examples)
    parts = _run(left, right, matrices * splits, examples // splits, _padded(positions, _DEPTH) // _DEPTH)
    total, squares = (x.reshape(matrices, splits, *x.shape[1:])[:, :, :m, :n].sum(1) for x in parts)
    return total, squares


def _splits(tiles: int, examples: int) -> int:
    """Into how many parts to cut the examples, so that the last wave of blocks does not leave most cores idle."""

    def time(splits: int) -> float:
        writing = 4  # a block's results take about as long as so many examples
        return math.ceil(tiles * splits / _CORES) * (examples / splits + writing)

    return min((splits for splits in range(1, _MOST_SPLITS + 1) if examples % splits == 0), key=time)


def _run(left: Array, right: Array, parts: int, examples: int, steps: int) -> list[Array]:
    """The rows of both factors run over (part, example, step, position). Returns two arrays [parts, M, N]."""
    # Pallas takes a second to import, and most programs never need it.
    from jax.experimental import pallas as pl
    from jax.experimental.pallas import mosaic_gpu as plgpu

    m, n = left.shape[1], right.shape[1]

    def kernel(*refs: Any) -> None:
        left_ref, right_ref, sum_ref, squares_ref, left_ring, right_ring, filled, emptied = refs
        i, j, part, group = map(lax.axis_index, ("m", "n", "part", "group"))

        @pl.when(group == _LOADER)
        def load() -> None:
            plgpu.set_max_registers(40, action="decrease")

            @pl.loop(0, examples * steps)
            def _(step: Array) -> None:
                slot, rows = lax.rem(step, _STAGES), pl.ds((part * examples * steps + step) * _DEPTH, _DEPTH)
                pl.when(step >= _STAGES)(lambda: plgpu.barrier_wait(emptied.at[slot]))
                for half in range(2):
                    source = left_ref.at[rows, pl.ds(i * _TILE + half * _HALF, _HALF)]
                    plgpu.copy_gmem_to_smem(source, left_ring.at[slot, half], filled.at[slot])
                source = right_ref.at[rows, pl.ds(j * _TILE, _TILE)]
                plgpu.copy_gmem_to_smem(source, right_ring.at[slot], filled.at[slot])

            for slot in range(min(_STAGES, examples * steps)):
                plgpu.barrier_wait(emptied.at[slot])

        @pl.when(group < _LOADER)
        def multiply() -> None:
            plgpu.set_max_registers(232, action="increase")

            def add_example(example: Array, totals: tuple[Array, Array]) -> tuple[Array, Array]:
                def gradient(accumulator: Any) -> Array:
                    for step in range(steps):
                        slot = lax.rem(example * steps + step, _STAGES)
                        plgpu.barrier_wait(filled.at[slot])
                        plgpu.wgmma(accumulator, left_ring.at[slot, group].transpose((1, 0)), right_ring.at[slot])
                        if step:  # the product before this one has finished, so its slot is free
                            plgpu.wgmma_wait(1)
                            plgpu.barrier_arrive(emptied.at[lax.rem(example * steps + step - 1, _STAGES)])
                    result = accumulator[...]
                    plgpu.barrier_arrive(emptied.at[slot])
                    return result

                x = pl.run_scoped(gradient, plgpu.ACC((_HALF, _TILE), jnp.float32))
                return totals[0] + x, totals[1] + x * x

            zero = plgpu.layout_cast(jnp.zeros((_HALF, _TILE), jnp.float32), plgpu.Layout.WGMMA)
            place = part, pl.ds(i * _TILE + group * _HALF, _HALF), pl.ds(j * _TILE, _TILE)
            sum_ref[place], squares_ref[place] = lax.fori_loop(0, examples, add_example, (zero, zero))

    layout = plgpu.TilingTransform((8, 64)), plgpu.SwizzleTransform(128)  # type: ignore[abstract]
    with jax.enable_x64(False), jax.default_matmul_precision(None):
        return plgpu.kernel(
            kernel,
            out_type=[jax.ShapeDtypeStruct((parts, m, n), jnp.float32)] * 2,
            scratch_types=[
                plgpu.SMEM((_STAGES, 2, _DEPTH, _HALF), left.dtype, transforms=layout),
                plgpu.SMEM((_STAGES, _DEPTH, _TILE), left.dtype, transforms=layout),
                plgpu.Barrier(num_arrivals=3, num_barriers=_STAGES),
                plgpu.Barrier(num_arrivals=2, num_barriers=_STAGES),
            ],
            grid=(parts, n // _TILE, m // _TILE),
            grid_names=("part", "n", "m"),
            num_threads=3,
            thread_name="group",
            compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane),
        )(left, right)
