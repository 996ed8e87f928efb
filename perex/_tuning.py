"""Every choice that depends on the hardware, in one record."""

import contextlib
import functools
import math
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import jax
from jax import lax

from perex._numerics import check_count

Platform = Literal["cpu", "gpu", "tpu"]

# The versions on which `make test-h100` compiles the Hopper kernel. Pallas changes between releases.
KERNEL_JAX_VERSIONS = ("0.11.2", "0.12.1", "0.12.2")


@dataclass(frozen=True)
class Tuning:
    """How perex computes on some devices. It changes speed, memory and rounding, and nothing else."""

    # "highest" widens factors to float32 and asks for the highest precision. "native" multiplies them as the model
    # does. "split" keeps the native units, but cuts wider operands into pieces so that nothing is rounded.
    products: Literal["highest", "native", "split"]
    # The mantissa bits that a matmul keeps of a float32 operand, at each precision that drops some.
    float32_bits: tuple[tuple[lax.Precision, int], ...]
    # Whether speed comes from staying in a cache, rather than from few, large kernels.
    fits_cache: bool
    # The scratch for one chunk of a statistic, on each device.
    working_bytes: int
    # The most scratch for a call, on each device.
    memory: int
    # A batch that takes no more scratch than this runs whole, however little `jax.grad` would take.
    whole_batch_bytes: int
    # When some examples need a careful pass, so many bytes of gradients are looked at together.
    careful_bytes: int
    # Writing and reading one number takes about as long as this many multiply-adds.
    memory_cost: int
    # So does one step of a loop that has a branch in it.
    step_cost: int
    # Whether sums are written as additions of slabs and products with ones, rather than as reductions.
    sums_by_products: bool
    # Whether XLA's own convolutions are quick in any layout, with any groups, and inside loops.
    library_convolutions: bool
    # Up to this many ids, repeats are found by comparing each with every other.
    few_ids: int
    # Past that, whether they are found by hashing rather than by sorting.
    hashes_ids: bool
    # A symmetric product is cut into strips of about this width, so that half of it need not be computed.
    strip_width: int
    # Whether sums of squares use the Hopper kernel.
    kernel: bool = False
    # How many devices share the call's arrays.
    devices: int = 1
    # Whether their mesh has an axis to spare beside that of the batch, over which weights may be sharded.
    shards_weights: bool = False


CPU = Tuning(
    products="highest",
    float32_bits=(),
    fits_cache=True,
    working_bytes=16 << 20,  # scratch past 32 MB is mapped afresh at every call, and falls out of the cache
    memory=1 << 62,
    whole_batch_bytes=0,
    careful_bytes=0,
    memory_cost=40,
    step_cost=10**6,
    sums_by_products=True,
    library_convolutions=False,
    few_ids=256,
    hashes_ids=True,
    strip_width=256,
)
GPU = Tuning(
    products="native",
    float32_bits=((lax.Precision.DEFAULT, 10), (lax.Precision.HIGH, 10)),  # TF32
    fits_cache=False,
    working_bytes=5 << 30,
    memory=60 << 30,  # what JAX takes of an H100; a card that reports its size replaces it
    whole_batch_bytes=20 << 30,
    careful_bytes=128 << 20,
    memory_cost=500,
    step_cost=10**10,
    sums_by_products=False,
    library_convolutions=True,
    few_ids=2048,
    hashes_ids=False,
    strip_width=768,
)


def _on_card(tuning: Tuning, memory: int) -> Tuning:
    """JAX takes three quarters of a card, so a third of `memory` is a quarter of the card."""
    return replace(tuning, memory=memory, whole_batch_bytes=memory // 3, working_bytes=memory // 12)


TPU = _on_card(replace(GPU, float32_bits=((lax.Precision.DEFAULT, 7),)), 16 << 30)
_BY_PLATFORM = {"cpu": CPU, "gpu": GPU, "tpu": TPU}


class Request(NamedTuple):
    """What the user has asked for with `tuning`."""

    platform: Platform | None = None
    memory: int | None = None


class Site(NamedTuple):
    """Where a call runs."""

    platform: str
    device: Any  # one of its devices, or None if this process has none
    devices: int
    mesh_axes: int = 1  # those with more than one device


# Both are part of the key of every JAX cache.
_REQUEST = jax.make_user_context(default_value=None)
_PINNED = jax.make_user_context(default_value=None)


def tuning(platform: Platform | None = None, *, memory: int | None = None) -> AbstractContextManager[Any]:
    """A context in which perex is traced for a platform, or within a limit on memory.

    Outside it, perex tunes for the devices that each call runs on. It changes only speed, memory and rounding.

    Args:
        platform: `"cpu"`, `"gpu"` or `"tpu"`. With it, a CPU can test the methods of an accelerator.
        memory: The bytes of scratch that a call may take on each device. Batches are split to fit, as far as perex's
            estimate goes, and down to one example for each device.

    Returns:
        The context manager.

    Examples:
        >>> with perex.tuning("gpu", memory=2**30):
        ...     perex.per_example_grad_norm(lambda w, x: (x @ w).mean())(jnp.ones(2), jnp.array([[3.0, 4.0]])).tolist()
        [5.0]
    """
    if platform not in (None, *_BY_PLATFORM):
        raise ValueError(f"platform must be 'cpu', 'gpu', 'tpu' or None; got {platform!r}.")
    if isinstance(memory, float) and memory.is_integer():
        memory = int(memory)
    if memory is not None:
        check_count("memory", memory, "It is a number of bytes.")

    @contextlib.contextmanager
    def context() -> Iterator[None]:
        outer = requested()
        with _REQUEST(Request(platform or outer.platform, int(memory) if memory else outer.memory)):
            yield

    return context()


def requested() -> Request:
    return _REQUEST.value or Request()


def pinned(choices: Tuning) -> AbstractContextManager[Any]:
    """Makes `current` return `choices`."""
    return _PINNED(choices)


def is_pinned() -> bool:
    return _PINNED.value is not None


def current() -> Tuning:
    """The choices for the call that is being traced."""
    return _PINNED.value or replace(tuning_for(site_of([]), requested()), kernel=False)


@contextlib.contextmanager
def without_rounding() -> Iterator[None]:
    """A context for products whose errors would be amplified, as in a linear solve."""
    now = current()
    with pinned(replace(now, products="split") if now.products == "native" else now):
        yield


@functools.cache
def tuning_for(site: Site, request: Request) -> Tuning:
    platform = request.platform or site.platform
    choices = replace(_BY_PLATFORM.get(platform, GPU), devices=site.devices, shards_weights=site.mesh_axes > 1)
    if site.device is not None and platform == site.platform != "cpu":
        if limit := _memory_limit(site.device):
            choices = _on_card(choices, limit)
        is_hopper = getattr(site.device, "compute_capability", None) == "9.0"
        # XLA cannot split a kernel among devices.
        choices = replace(choices, kernel=is_hopper and site.devices == 1 and jax.__version__ in KERNEL_JAX_VERSIONS)
    if request.memory:
        working = min(choices.working_bytes, max(request.memory // 4, 1))
        choices = replace(choices, memory=request.memory, whole_batch_bytes=request.memory, working_bytes=working)
    return choices


def _memory_limit(device: Any) -> int | None:
    try:
        return (device.memory_stats() or {}).get("bytes_limit")
    except jax.errors.JaxRuntimeError:  # a device that is only compiled for, or another process's
        return None


def site_of(arrays: Iterable[Any]) -> Site:
    """Where a call on `arrays` runs. For tracers with no mesh, that is a guess from JAX's default device."""
    meshes, placed = [jax.sharding.get_abstract_mesh()], list[Any]()
    for x in arrays:
        if isinstance(x, jax.core.Tracer):
            meshes.append(jax.typeof(x).sharding.mesh)
        elif isinstance(x, jax.Array) and x.committed:
            placed.append(x.sharding)
    mesh = next((mesh for mesh in meshes if not mesh.empty), None)
    if mesh is not None:
        sizes = [size for name, size in mesh.shape.items() if name not in mesh.manual_axes and size > 1]
        platform = mesh.abstract_device.platform if mesh.abstract_device else jax.default_backend()
        return site_on(platform, math.prod(sizes))._replace(mesh_axes=len(sizes))
    if placed:
        widest = max(placed, key=lambda sharding: sharding.num_devices)
        device: Any = min(widest.addressable_devices, key=lambda device: device.id)
        sizes = list(widest.mesh.shape.values()) if isinstance(widest, jax.NamedSharding) else []
        return Site(device.platform, device, widest.num_devices, sum(size > 1 for size in sizes))
    default = jax.config.jax_default_device
    return site_on(getattr(default, "platform", default) or jax.default_backend(), 1)


def site_on(platform: str, devices: int, backend: Any = None) -> Site:
    """So many devices of a platform, like the first of `backend` if that is of this platform."""
    platform = "gpu" if platform in ("cuda", "rocm") else platform
    known = (backend.local_devices() or backend.devices()) if backend else jax.local_devices()
    return Site(platform, known[0] if known[0].platform == platform else None, devices)
