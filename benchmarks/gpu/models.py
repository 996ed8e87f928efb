"""Full-size models. Weights are float32, and `dtype` is the type that the layers compute in."""

from collections.abc import Callable
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from benchmarks.models import Problem, Workload

DTYPES = {"bf16": jnp.bfloat16, "float32": jnp.float32}


def attend(q: Array, k: Array, v: Array, causal: bool) -> Array:
    """Attention with heads of width 64, for arrays [B, T, width]."""
    heads = (x.reshape(*x.shape[:2], -1, 64) for x in (q, k, v))
    return jax.nn.dot_product_attention(*heads, is_causal=causal).reshape(q.shape)


class Block(nn.Module):
    dtype: Any
    causal: bool

    @nn.compact
    def __call__(self, x: Array) -> Array:
        dense, norm, width = partial(nn.Dense, dtype=self.dtype), partial(nn.LayerNorm, dtype=self.dtype), x.shape[-1]
        x += dense(width)(attend(*jnp.split(dense(3 * width)(norm()(x)), 3, -1), self.causal))
        return x + dense(width)(nn.gelu(dense(4 * width)(norm()(x))))


class GPT2(nn.Module):
    dtype: Any

    @nn.compact
    def __call__(self, ids: Array) -> Array:
        embed = nn.Embed(50304, 768, dtype=self.dtype)
        x = embed(ids) + nn.Embed(1024, 768, dtype=self.dtype)(jnp.arange(ids.shape[1]))
        for _ in range(12):
            x = Block(self.dtype, causal=True)(x)
        return embed.attend(nn.LayerNorm(dtype=self.dtype)(x)).astype(jnp.float32)


class ViTBase(nn.Module):
    dtype: Any

    @nn.compact
    def __call__(self, x: Array) -> Array:
        x = nn.Conv(768, (16, 16), 16, dtype=self.dtype)(x).reshape(len(x), -1, 768)
        x += self.param("positions", nn.initializers.normal(), x.shape[1:]).astype(self.dtype)
        for _ in range(12):
            x = Block(self.dtype, causal=False)(x)
        return nn.Dense(1000, dtype=self.dtype)(nn.LayerNorm(dtype=self.dtype)(x).mean(1)).astype(jnp.float32)


class GatedBlock(nn.Module):
    dtype: Any
    rank: int  # of LoRA adapters on the queries and values

    @nn.compact
    def __call__(self, x: Array, _: None) -> tuple[Array, None]:
        dense, width = partial(nn.Dense, use_bias=False, dtype=self.dtype), x.shape[-1]

        def project(h: Array, name: str) -> Array:
            y = dense(width, name=name)(h)
            if self.rank and name in ("q", "v"):
                y += dense(width, name=f"lora_{name}_b")(dense(self.rank, name=f"lora_{name}_a")(h))
            return y

        h = nn.RMSNorm(dtype=self.dtype)(x)
        x += project(attend(*(project(h, name) for name in "qkv"), causal=True), "out")
        h = nn.RMSNorm(dtype=self.dtype)(x)
        return x + dense(width)(nn.silu(dense(5632)(h)) * dense(5632)(h)), None


class Gated(nn.Module):
    dtype: Any
    rank: int = 0

    @nn.compact
    def __call__(self, ids: Array) -> Array:
        embed = nn.Embed(32000, 2048, dtype=self.dtype)
        block = nn.remat(GatedBlock, prevent_cse=False)
        stack = nn.scan(block, variable_axes={"params": 0}, split_rngs={"params": True}, length=16)
        x, _ = stack(self.dtype, self.rank)(embed(ids), None)
        return embed.attend(nn.RMSNorm(dtype=self.dtype)(x)).astype(jnp.float32)


def _standardised_convolution(x: Array, w: Array, *args: Any, **kwargs: Any) -> Array:
    """Gives each output channel's weights zero mean and unit norm (Qiao et al. 2019)."""
    w = w.astype(jnp.float32)
    w = (w - w.mean((0, 1, 2))) * jax.lax.rsqrt(w.var((0, 1, 2)) * w[..., 0].size + 1e-4)
    return jax.lax.conv_general_dilated(x, w.astype(x.dtype), *args, **kwargs)


class WideResNet(nn.Module):
    dtype: Any
    standardised: bool = False

    @nn.compact
    def __call__(self, x: Array) -> Array:
        convolution = _standardised_convolution if self.standardised else None

        def conv(x: Array, width: int, size: int, stride: int = 1) -> Array:
            options = {"use_bias": False, "dtype": self.dtype, "conv_general_dilated": convolution}
            return nn.Conv(width, (size, size), stride, **options)(x)

        def activate(x: Array) -> Array:
            return nn.relu(nn.GroupNorm(16, dtype=self.dtype)(x))

        x = conv(x, 16, 3)
        for width, stride in ((64, 1), (64, 1), (128, 2), (128, 1), (256, 2), (256, 1)):
            h = activate(x)
            skip = x if x.shape[-1] == width else conv(h, width, 1, stride)
            x = skip + conv(activate(conv(h, width, 3, stride)), width, 3)
        return nn.Dense(10, dtype=self.dtype)(activate(x).mean((1, 2))).astype(jnp.float32)


class MLP(nn.Module):
    dtype: Any

    @nn.compact
    def __call__(self, x: Array) -> Array:
        for _ in range(4):
            x = nn.relu(nn.Dense(4096, dtype=self.dtype)(x))
        return nn.Dense(10, dtype=self.dtype)(x).astype(jnp.float32)


def _workload(
    description: str, model: Callable[[Any], nn.Module], shape: tuple[int, ...], batch: int, ids: int = 0
) -> Callable[[Any], Workload]:
    return lambda dtype: Workload(description, model(dtype), shape, (batch, batch), ids)


WORKLOADS = {
    "gpt2": _workload("GPT-2 small, tied, 128 × 128 tokens", GPT2, (128,), 128, 50304),
    "gpt2-long": _workload("the same, 16 × 1,024 tokens", GPT2, (1024,), 16, 50304),
    "vit-b": _workload("ViT-B/16, 128 images of 196 patches", ViTBase, (224, 224, 3), 128),
    "0.9b": _workload("0.9B gated model, scanned and rematerialised, 16 × 512 tokens", Gated, (512,), 16, 32000),
    "lora": _workload("the same, frozen, with adapters of rank 16", partial(Gated, rank=16), (512,), 16, 32000),
    "wrn": _workload("WRN-16-4 with GroupNorm, 512 images of 32 × 32", WideResNet, (32, 32, 3), 512),
    "wrn-ws": _workload(
        "the same, with standardised weights", partial(WideResNet, standardised=True), (32, 32, 3), 512
    ),
    "mlp": _workload("MLP 1024-4096×4-10, 4,096 examples", MLP, (1024,), 4096),
}


def build(name: str, dtype: str, *, abstract: bool, batch: int | None = None) -> Problem:
    work = WORKLOADS[name](DTYPES[dtype])
    return Problem.build(name, batch or work.batches[1], abstract, work)
