"""The workloads: stock Flax models with seeded random data."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import traverse_util
from jax import Array


class MLP(nn.Module):
    widths: tuple[int, ...]
    rows: int = 0  # of a table whose mean row is the input, if any

    @nn.compact
    def __call__(self, x: Array) -> Array:
        x = nn.Embed(self.rows, 64)(x).mean(1) if self.rows else x
        for width in self.widths:
            x = nn.relu(nn.Dense(width)(x))
        return nn.Dense(10)(x)


class CNN(nn.Module):
    @nn.compact
    def __call__(self, x: Array) -> Array:
        for width in (32, 64, 128):
            x = nn.avg_pool(nn.relu(nn.Conv(width, (3, 3))(x)), (2, 2), (2, 2))
        return nn.Dense(10)(nn.relu(nn.Dense(256)(x.reshape(len(x), -1))))


class ResNet18(nn.Module):
    @nn.compact
    def __call__(self, x: Array) -> Array:
        def conv(x: Array, width: int, size: int, stride: int = 1) -> Array:
            return nn.GroupNorm(16)(nn.Conv(width, (size, size), stride, use_bias=False)(x))

        x = nn.relu(conv(x, 64, 3))
        for width in (64, 64, 128, 128, 256, 256, 512, 512):
            stride = width // x.shape[-1]
            y = conv(nn.relu(conv(x, width, 3, stride)), width, 3)
            x = nn.relu(y + (x if stride == 1 else conv(x, width, 1, stride)))
        return nn.Dense(10)(x.mean((1, 2)))


class Depthwise(nn.Module):
    @nn.compact
    def __call__(self, x: Array) -> Array:
        x = nn.relu(nn.Conv(32, (3, 3))(x))
        for width in (64, 128, 256):
            x = nn.relu(nn.Conv(x.shape[-1], (3, 3), 2, feature_group_count=x.shape[-1])(x))
            x = nn.relu(nn.Conv(width, (1, 1))(x))
        return nn.Dense(10)(x.mean((1, 2)))


class Block(nn.Module):
    causal: bool = True
    rank: int = 0  # of LoRA adapters on the queries and values
    experts: int = 0

    def dense(self, x: Array, name: str, adapted: bool = False) -> Array:
        y = nn.Dense(x.shape[-1], name=name)(x)
        if adapted and self.rank:
            low = nn.Dense(self.rank, use_bias=False, name=f"lora_{name}_a")(x)
            y += nn.Dense(x.shape[-1], use_bias=False, name=f"lora_{name}_b")(low)
        return y

    @nn.compact
    def __call__(self, x: Array, _: None = None) -> tuple[Array, None]:
        h, width = nn.LayerNorm()(x), x.shape[-1]
        q, k, v = (self.dense(h, name, name != "k").reshape(*x.shape[:2], 4, -1) for name in "qkv")
        x += self.dense(jax.nn.dot_product_attention(q, k, v, is_causal=self.causal).reshape(x.shape), "out")
        h = nn.LayerNorm()(x)
        if not self.experts:
            return x + nn.Dense(width)(nn.gelu(nn.Dense(4 * width)(h))), None
        scores = nn.softmax(nn.Dense(self.experts)(h))
        gates = jnp.where(scores >= jax.lax.top_k(scores, 2)[0][..., -1:], scores, 0)
        h = nn.gelu(nn.Einsum((self.experts, width, 2 * width), "btd,edf->btef", use_bias=False)(h))
        return x + nn.Einsum((self.experts, 2 * width, width), "btef,efd->btd", use_bias=False)(
            h * gates[..., None]
        ), None


class GPT(nn.Module):
    vocabulary: int
    width: int
    layers: int
    scanned: bool = False
    rank: int = 0
    experts: int = 0

    @nn.compact
    def __call__(self, ids: Array) -> Array:
        embed = nn.Embed(self.vocabulary, self.width)
        x = embed(ids) + nn.Embed(ids.shape[1], self.width)(jnp.arange(ids.shape[1]))
        if self.scanned:
            stack = nn.scan(
                nn.remat(Block), variable_axes={"params": 0}, split_rngs={"params": True}, length=self.layers
            )
            x, _ = stack()(x, None)
        else:
            for _ in range(self.layers):
                x, _ = Block(rank=self.rank, experts=self.experts)(x)
        return embed.attend(nn.LayerNorm()(x))


class ViT(nn.Module):
    @nn.compact
    def __call__(self, x: Array) -> Array:
        x = nn.Conv(192, (4, 4), 4)(x).reshape(len(x), -1, 192)
        x += self.param("positions", nn.initializers.normal(), x.shape[1:])
        for _ in range(3):
            x, _ = Block(causal=False)(x)
        return nn.Dense(10)(nn.LayerNorm()(x).mean(1))


class LSTM(nn.Module):
    @nn.compact
    def __call__(self, x: Array) -> Array:
        return nn.Dense(10)(nn.RNN(nn.OptimizedLSTMCell(256))(x)[:, -1])


class Workload(NamedTuple):
    description: str
    model: nn.Module
    shape: tuple[int, ...]  # of one input
    batches: tuple[int, int]
    ids: int = 0  # inputs are ids below this, if not zero


WORKLOADS = {
    "mlp": Workload("784-1024×3-10", MLP((1024,) * 3), (784,), (16, 256)),
    "cnn": Workload("3×3 convolutions 32-64-128, dense 256, 32×32×3", CNN(), (32, 32, 3), (8, 64)),
    "gpt": Workload("4 layers, width 256, tied vocabulary 8,192, T 64", GPT(8192, 256, 4), (64,), (4, 32), 8192),
    "bag": Workload("100,000×64 table, 20 ids, MLP head", MLP((128,), 100_000), (20,), (16, 128), 100_000),
    "resnet": Workload("ResNet-18 with GroupNorm, 32×32×3", ResNet18(), (32, 32, 3), (2, 16)),
    "depthwise": Workload("3 separable blocks, 32×32×3", Depthwise(), (32, 32, 3), (8, 64)),
    "vit": Workload("3 layers, width 192, 64 patches", ViT(), (32, 32, 3), (4, 32)),
    "scan32": Workload(
        "6 scanned, rematerialised layers, width 256, T 32", GPT(512, 256, 6, True), (32,), (4, 32), 512
    ),
    "scan512": Workload("the same at T 512", GPT(512, 256, 6, True), (512,), (2, 4), 512),
    "lora": Workload("rank 8 on a frozen 3-layer GPT, width 256, T 64", GPT(512, 256, 3, rank=8), (64,), (4, 32), 512),
    "lstm": Workload("256 units, 32 steps of 128 inputs", LSTM(), (32, 128), (8, 64)),
    "moe": Workload("2 layers, top 2 of 8 experts, width 128, T 32", GPT(512, 128, 2, experts=8), (32,), (4, 32), 512),
    "tiny": Workload("20-32-10: 1,002 parameters", MLP((32,)), (20,), (16, 1024)),
}


@dataclass
class Problem:
    """Every contender is a function of `args`, so that nothing is folded in as a constant."""

    name: str
    model: nn.Module
    args: tuple[Any, Any, Array, Array]  # params, frozen params, x, y

    @classmethod
    def build(cls, name: str, batch: int, abstract: bool = False, work: Workload | None = None) -> "Problem":
        """`abstract` gives parameters of the right shapes that take no time or memory to make."""
        work, random = work or WORKLOADS[name], np.random.default_rng(0)
        shape = (batch, *work.shape)
        x = jnp.asarray(random.integers(work.ids, size=shape) if work.ids else random.normal(size=shape))
        init = jax.jit(work.model.init)
        params = (init.eval_shape if abstract else init)(jax.random.key(0), x[:1])["params"]
        params = jax.tree.map(lambda p: np.broadcast_to(np.float32(0), p.shape), params) if abstract else params
        flat = traverse_util.flatten_dict(params, sep="/")
        frozen = {key: flat.pop(key) for key in list(flat) if name == "lora" and "lora" not in key}
        problem = cls(name, work.model, (flat, frozen, x, x))
        out = jax.eval_shape(problem.apply(frozen), flat, x).shape
        problem.args = flat, frozen, x, jnp.asarray(random.integers(out[-1], size=out[:-1]))
        return problem

    def apply(self, frozen: Any) -> Callable[[Any, Array], Array]:
        return lambda params, x: self.model.apply({"params": traverse_util.unflatten_dict(params | frozen, sep="/")}, x)

    def loss(self, frozen: Any) -> Callable[[Any, Array, Array], Array]:
        apply = self.apply(frozen)
        return lambda params, x, y: optax.softmax_cross_entropy_with_integer_labels(apply(params, x), y).mean()

    @property
    def batch(self) -> int:
        return len(self.args[2])

    @property
    def parameters(self) -> int:
        return sum(x.size for x in self.args[0].values())
