"""Small Flax models of each family. Each function returns (apply, params, x)."""

import flax.linen as nn
import jax
import optax

from tests.reference import integers, normal

CLASSES, BATCH = 3, 5


class CNN(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.tanh(nn.Conv(16, (3, 3), strides=2)(x))
        x = nn.tanh(nn.GroupNorm(4)(nn.Conv(16, (3, 3))(x)))
        return nn.Dense(CLASSES)(x.reshape(len(x), -1))


class Transformer(nn.Module):
    @nn.compact
    def __call__(self, ids):
        embed = nn.Embed(40, 16)
        h = embed(ids) + self.param("positions", nn.initializers.normal(), (8, 16))[: ids.shape[1]]
        h += nn.MultiHeadDotProductAttention(2)(nn.LayerNorm()(h))
        h += nn.Dense(16)(nn.gelu(nn.Dense(32)(h)))
        return embed.attend(h)[:, -1, :CLASSES]


class LSTM(nn.Module):
    @nn.compact
    def __call__(self, x):
        cell = nn.OptimizedLSTMCell(12)
        start = 0 * x[:, 0], 0 * x[:, 0]
        return nn.Dense(CLASSES)(nn.RNN(cell)(x, initial_carry=start)[:, -1])


class Bag(nn.Module):
    @nn.compact
    def __call__(self, ids):
        return nn.Dense(CLASSES)(nn.tanh(nn.Embed(50, 8)(ids).mean(1)))


MODELS = {
    "mlp": (nn.Sequential([nn.Dense(16), nn.tanh, nn.Dense(CLASSES)]), normal(BATCH, 10)),
    "cnn": (CNN(), normal(BATCH, 4, 4, 2)),
    "transformer": (Transformer(), integers(5, BATCH, 4)),
    "lstm": (LSTM(), normal(BATCH, 3, 12)),
    "bag": (Bag(), integers(9, BATCH, 6)),
}


def build(name):
    """(apply, loss, params, x, y)."""
    model, x = MODELS[name]
    apply = lambda params, x: model.apply({"params": params}, x)
    loss = lambda params, x, y: optax.softmax_cross_entropy_with_integer_labels(apply(params, x), y).mean()
    return apply, loss, jax.jit(model.init)(jax.random.key(0), x)["params"], x, integers(CLASSES, BATCH)
