"""Losses as people write them with Flax, Equinox, Haiku and diffrax. None may be refused.

Each returns (loss, params, *batch). For all of them, `jax.grad` must be a weighted sum of the examples' gradients.
"""

import diffrax
import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax
import optimistix
import pytest
from flax import nnx
from jax import lax
from jax.experimental.ode import odeint

import perex
from tests.reference import double, flat, integers, matrix, normal

B, T, D, V = 4, 6, 8, 11
KEY = jax.random.key(0)
X, Y, IMAGES, IDS = normal(B, D), integers(3, B), normal(B, 4, 4, 3), integers(V, B, T)
MASK = np.arange(T) < np.array([[6], [3], [4], [2]])
LM = {"table": normal(V, D), "w": normal(D, D) / 3}
xent = optax.softmax_cross_entropy_with_integer_labels
LOSSES = {}


def case(make):
    LOSSES[make.__name__] = make
    return make


def hidden(p, ids):
    return jnp.tanh(jnp.cumsum(p["table"][ids], -2) @ p["w"])


def language_model(p, ids):
    return hidden(p, ids) @ p["table"].T


def log_probs(p, ids):
    return jnp.take_along_axis(nn.log_softmax(language_model(p, ids[..., :-1])), ids[..., 1:, None], -1).squeeze(-1)


def linen(model, *inputs):
    return jax.jit(model.init)(KEY, *inputs)


@case
def linen_cnn():
    pool = lambda x: nn.max_pool(x, (2, 2), (2, 2), "SAME")
    model = nn.Sequential([nn.Conv(4, (3, 3)), nn.relu, pool, lambda x: x.reshape((x.shape[0], -1)), nn.Dense(3)])
    loss = lambda p, x, y: jnp.mean(optax.softmax_cross_entropy(model.apply(p, x), nn.one_hot(y, 3)))
    return loss, linen(model, IMAGES), IMAGES, Y


@case
def linen_resnet_with_smoothing_and_decay():
    model = nn.Sequential([nn.Conv(4, (3, 3), 2), nn.GroupNorm(2), nn.swish, lambda x: x.mean((1, 2)), nn.Dense(3)])

    def loss(p, batch):
        labels = optax.smooth_labels(nn.one_hot(batch["label"], 3), 0.1)
        decay = sum(jnp.sum(w**2) for w in jax.tree.leaves(p) if w.ndim > 1)
        return optax.softmax_cross_entropy(model.apply(p, batch["image"]), labels).mean() + 1e-3 * decay

    return loss, linen(model, IMAGES), {"image": IMAGES, "label": Y}


@case
def linen_transformer_over_padded_tokens():
    class Model(nn.Module):
        @nn.compact
        def __call__(self, ids, mask):
            attends = nn.combine_masks(nn.make_attention_mask(mask, mask), nn.make_causal_mask(ids))
            h = nn.Embed(V, D)(jnp.pad(ids, ((0, 0), (1, 0)))[:, :-1])
            h += nn.Embed(T, D)(jnp.broadcast_to(jnp.arange(T), ids.shape))
            return nn.Dense(V)(h + nn.MultiHeadDotProductAttention(2)(nn.LayerNorm()(h), mask=attends))

    def loss(p, ids, mask):
        logits = Model().apply(p, ids, mask)
        z = nn.logsumexp(logits, -1)
        return (xent(logits, ids) * mask).sum() / mask.sum() + 1e-2 * (z**2 * mask).sum() / mask.sum()

    return loss, linen(Model(), IDS, MASK), IDS, MASK.astype("f4")


@case
def linen_lstm_with_lengths():
    model = nn.Bidirectional(nn.RNN(nn.LSTMCell(4)), nn.RNN(nn.GRUCell(4)))
    x, lengths = normal(B, T, 3), MASK.sum(1)

    def loss(p, x, lengths):
        last = model.apply(p, x, seq_lengths=lengths)[jnp.arange(len(x)), lengths - 1]
        return optax.sigmoid_binary_cross_entropy(last.sum(-1), lengths % 2).mean()

    return loss, linen(model, x), x, lengths


@case
def linen_unet_with_dice_for_each_image():
    up = lambda x: jax.image.resize(x, (len(x), 8, 8, x.shape[-1]), "bilinear")
    model = nn.Sequential([nn.Conv(4, (3, 3), 2), nn.ConvTranspose(4, (2, 2), (2, 2)), up, nn.Conv(1, (1, 1))])

    def loss(p, x, target):
        probs = nn.sigmoid(model.apply(p, x))[..., 0]
        return 1 - jnp.mean(2 * (probs * target).sum((1, 2)) / (probs.sum((1, 2)) + target.sum((1, 2))))

    return loss, linen(model, IMAGES), IMAGES, normal(B, 8, 8) > 0


@case
def vision_transformer_with_a_class_token():
    def loss(p, x, y):
        patches = x.reshape(len(x), 2, 2, 2, 2, 3).transpose(0, 1, 3, 2, 4, 5).reshape(len(x), 4, 12) @ p["patch"]
        h = jnp.concatenate([jnp.tile(p["token"], [len(x), 1, 1]), patches], 1).reshape(len(x), 5, 2, 4)
        return xent(nn.dot_product_attention(h, h, h)[:, 0].reshape(len(x), -1), y).mean()

    return loss, {"patch": normal(12, D) / 4, "token": normal(1, 1, D)}, IMAGES, Y


@case
def heads_folded_into_the_batch():
    def loss(p, ids):
        h = hidden(p, ids).reshape(len(ids), T, 2, 4).swapaxes(1, 2).reshape(-1, T, 4)
        bias = jnp.tile(jnp.array([0.5, 0.25])[:, None, None] * -jnp.arange(T), (len(ids), 1, 1))
        mixed = nn.softmax(h @ h.swapaxes(1, 2) + bias, where=jnp.tri(T, dtype=bool)) @ h
        return (mixed.reshape(len(ids), 2, T, 4)[:, :, -1] ** 2).mean()

    return loss, LM, IDS


@case
def rotary_positions_and_grouped_queries():
    def loss(p, ids, mask):
        angles = (jnp.cumsum(mask, 1) - 1)[..., None, None] / 10.0 ** jnp.arange(2)
        a, b = jnp.split(hidden(p, ids).reshape(*ids.shape, 2, 4), 2, -1)
        q = jnp.concatenate([a * jnp.cos(angles) - b * jnp.sin(angles), b * jnp.cos(angles) + a * jnp.sin(angles)], -1)
        out = jax.nn.dot_product_attention(q, q[:, :, :1], q[:, :, 1:], mask=mask[:, None, None], is_causal=True)
        return jnp.mean(out**2)

    return loss, LM, IDS, MASK


@case
def flattened_tokens_with_an_ignored_label():
    def loss(p, ids, labels):
        logits, labels = language_model(p, ids).reshape(-1, V), labels.reshape(-1)
        valid = labels != -100
        picked = nn.log_softmax(logits)[jnp.arange(len(labels)), jnp.where(valid, labels, 0)]
        return -jnp.sum(jnp.where(valid, picked, 0)) / jnp.clip(valid.sum(), 1)

    return loss, LM, IDS, np.where(MASK, IDS[::-1], -100)


@case
def cross_entropy_in_chunks_of_time():
    def loss(p, ids, mask):
        cut = lambda x: x.reshape(len(x), 3, 2, *x.shape[2:]).swapaxes(0, 1)

        @jax.checkpoint
        def chunk(sums, xs):
            h, ids, mask = xs
            return (sums[0] + (xent(h @ p["table"].T, ids) * mask).sum(), sums[1] + mask.sum()), None

        (total, count), _ = lax.scan(chunk, (0.0, 0), (cut(hidden(p, ids)), cut(ids), cut(mask)))
        return total / count

    return loss, LM, IDS, MASK


@case
def cross_entropy_in_chunks_of_flat_tokens():
    def loss(p, ids, mask):
        cut = lambda x: jnp.pad(x, [(0, -len(x) % 4)] + [(0, 0)] * (x.ndim - 1)).reshape(-1, 4, *x.shape[1:])
        chunks = cut(hidden(p, ids).reshape(-1, D)), cut(ids.ravel()), cut(mask.ravel())
        return lax.map(lambda c: xent(c[0] @ p["table"].T, c[1]) @ c[2].astype("f4"), chunks).sum() / mask.sum()

    return loss, LM, IDS, MASK


@case
def cross_entropy_in_two_halves():
    def loss(p, ids):
        halves = zip(jnp.split(hidden(p, ids).reshape(-1, D), 2), jnp.split(ids.ravel(), 2), strict=True)
        return jnp.concatenate([xent(h @ p["table"].T, y) for h, y in halves]).mean()

    return loss, LM, IDS


@case
def cross_entropy_in_chunks_of_vocabulary():
    def loss(p, ids):
        h = hidden(p, ids)
        step = lambda z, rows: (jnp.logaddexp(z, nn.logsumexp(h @ rows.T, -1)), None)
        z, _ = lax.scan(step, jnp.full(ids.shape, -jnp.inf), p["table"][:10].reshape(2, 5, D))
        return (z - (h * p["table"][ids]).sum(-1)).mean()

    return loss, LM, IDS


@case
def dpo():
    def loss(p, chosen, rejected, mask):
        ids, masks = jnp.concatenate([chosen, rejected]), jnp.concatenate([mask, mask])[:, 1:]
        ratios = ((log_probs(p, ids) - lax.stop_gradient(log_probs(jax.tree.map(jnp.cos, p), ids))) * masks).sum(-1)
        return -nn.log_sigmoid(0.1 * (ratios[: len(chosen)] - ratios[len(chosen) :])).mean()

    return loss, LM, IDS, IDS[::-1], MASK


@case
def grpo_with_a_group_for_each_prompt():
    def loss(p, ids, rewards, old):
        advantages = ((rewards - rewards.mean(1, keepdims=True)) / (rewards.std(1, keepdims=True) + 1e-4)).reshape(
            -1, 1
        )
        gap = log_probs(p, ids.reshape(-1, T)) - old.reshape(-1, T - 1)
        surrogate = jnp.minimum(jnp.exp(gap) * advantages, jnp.clip(jnp.exp(gap), 0.8, 1.2) * advantages)
        return -(surrogate - 0.04 * (jnp.exp(-gap) + gap - 1)).mean(1).mean()

    return loss, LM, integers(V, B, 3, T), normal(B, 3), normal(B, 3, T - 1) / 9 - 2.5


@case
def ppo_with_a_gaussian_policy():
    def loss(p, x, actions, advantages):
        mean, value = x @ p["actor"], (x @ p["critic"]).squeeze()
        log_std = jnp.broadcast_to(p["log_std"], mean.shape)
        ratio = jnp.exp(jax.scipy.stats.norm.logpdf(actions, mean, jnp.exp(log_std)).sum(-1) + 3)
        policy = -jnp.minimum(ratio * advantages, jnp.clip(ratio, 0.8, 1.2) * advantages).mean()
        return policy + 0.5 * jnp.square(value - advantages).mean() - 0.01 * log_std.sum(-1).mean()

    return (
        loss,
        {"actor": normal(D, 2) / 4, "critic": normal(D, 1), "log_std": normal(2) / 4},
        X,
        normal(B, 2),
        normal(B),
    )


@case
def double_q_learning():
    def loss(w, x, action, reward, following):
        rows = np.arange(len(x))
        target = reward + 0.9 * (following @ jnp.sin(w))[rows, (following @ w).argmax(1)]
        return optax.huber_loss((x @ w)[rows, action], lax.stop_gradient(target)).mean()

    return loss, normal(D, 3), X, Y, normal(B), X[::-1]


@case
def distillation_and_a_focal_term():
    def loss(w, x, teacher, y):
        soft = optax.kl_divergence(nn.log_softmax(x @ w / 2), nn.softmax(teacher / 2))
        return 4 * soft.mean() + optax.sigmoid_focal_loss(x @ w, nn.one_hot(y, 3)).mean()

    return loss, normal(D, 3), X, normal(B, 3), Y


@case
def connectionist_temporal_classification():
    def loss(p, ids, mask, labels):
        return optax.ctc_loss(language_model(p, ids), 1.0 - mask, labels, jnp.zeros(labels.shape)).mean()

    return loss, LM, IDS, MASK, 1 + IDS[:, :1] % 9


@case
def triplets_in_one_pass():
    def loss(w, *three):
        z = jnp.concatenate(three) @ w
        anchor, positive, negative = (z / jnp.linalg.norm(z, axis=-1, keepdims=True)).reshape(3, -1, 4)
        return optax.losses.triplet_margin_loss(anchor, positive, negative, margin=2.0).mean()

    return loss, normal(D, 4), X, X**2, X[::-1]


def routed(p, ids, put_back):
    h = hidden(p, ids).reshape(-1, D)
    gates, experts = lax.top_k(nn.softmax(h @ p["router"]), 2)
    order = jnp.argsort(experts.ravel())
    sizes = (
        nn.one_hot(experts.ravel(), 3, dtype="i4").sum(0)
        if put_back == "add"
        else jnp.bincount(experts.ravel(), length=3)
    )
    rows = h[order // 2] if put_back == "add" else jnp.take(jnp.repeat(h, 2, 0), order, axis=0)
    out = lax.ragged_dot(nn.gelu(lax.ragged_dot(rows, p["up"], sizes)), p["down"], sizes)
    if put_back == "add":
        out = jnp.zeros_like(h).at[order // 2].add(out * gates.ravel()[order, None])
    else:
        out = jnp.einsum("nkd,nk->nd", out[jnp.argsort(order)].reshape(-1, 2, D), gates)
    return xent((h + out).reshape(*ids.shape, D) @ p["table"].T, ids).mean()


EXPERTS = {**LM, "router": normal(D, 3), "up": normal(3, D, 5) / 3, "down": normal(3, 5, D) / 3}
LOSSES["experts put back by an inverse"] = lambda: (lambda p, ids: routed(p, ids, "inverse"), EXPERTS, IDS)
LOSSES["experts put back by a sum"] = lambda: (lambda p, ids: routed(p, ids, "add"), EXPERTS, IDS)


@case
def experts_with_a_capacity_for_each_sequence():
    def loss(p, ids):
        h = hidden(p, ids)
        probs = nn.softmax(h @ p["router"])
        chosen = nn.one_hot(probs.argmax(-1), 3)
        dispatch = chosen[..., None] * nn.one_hot((jnp.cumsum(chosen, 1) - 1).astype(int), 3)
        out = jnp.einsum("becf,btec,bte->btf", jnp.einsum("btd,btec,edf->becf", h, dispatch, p["up"]), dispatch, probs)
        return (out**2).mean() + (chosen.mean(1) * probs.mean(1)).sum(-1).mean()

    return loss, EXPERTS, IDS


@case
def state_space_by_an_associative_scan():
    def loss(p, ids):
        h = hidden(p, ids)
        _, states = lax.associative_scan(lambda a, b: (a[0] * b[0], b[0] * a[1] + b[1]), (nn.sigmoid(h), h), axis=1)
        return jnp.abs(jnp.fft.rfft(states, axis=1)).mean()

    return loss, LM, IDS


@case
def a_graph_for_each_example():
    def one(w, nodes, senders, receivers):
        return jnp.tanh(jax.ops.segment_sum(nodes[senders] @ w, receivers, len(nodes))).max(0).sum()

    loss = lambda w, *graphs: jax.vmap(one, (None, 0, 0, 0))(w, *graphs).mean()
    return loss, normal(D, D) / 3, normal(B, 5, D), IDS % 5, IDS[::-1] % 5


@case
def physics_informed():
    u = lambda p, x: jnp.tanh(x @ p["w"]).sum()
    loss = lambda p, x: jnp.mean(jax.vmap(lambda x: jnp.trace(jax.hessian(u, 1)(p, x)) - x[0])(x) ** 2)
    return loss, {"w": LM["w"]}, X


@case
def a_gradient_penalty_on_the_whole_batch():
    def loss(w, x):
        slopes = jax.grad(lambda x: jnp.tanh(x @ w).sum())(x)
        return ((jnp.linalg.norm(slopes, axis=1) - 1) ** 2).mean()

    return loss, LM["w"], X


@case
def a_gaussian_with_a_full_covariance():
    def loss(p, x):
        return -jax.scipy.stats.multivariate_normal.logpdf(x, p["table"][0], p["w"] @ p["w"].T + jnp.eye(D)).mean()

    return loss, LM, X


@case
def vector_quantisation():
    def loss(p, x):
        z = (x @ p["w"]).reshape(-1, 4)
        codes = p["table"][:, :4]
        nearest = codes[jnp.argmin((z**2).sum(1, keepdims=True) - 2 * z @ codes.T + (codes**2).sum(1), 1)]
        straight = (z + lax.stop_gradient(nearest - z)).reshape(x.shape)
        return ((straight - x) ** 2).mean() + ((lax.stop_gradient(z) - nearest) ** 2).mean()

    return loss, LM, X


@case
def bilinear_sampling():
    def loss(w, images, points):
        sample = lambda image, at: jax.scipy.ndimage.map_coordinates(image[..., 0], list(1.5 + jnp.tanh(at @ w).T), 1)
        return jax.vmap(sample)(images, points).sum(1).mean()

    return loss, normal(D, 2), IMAGES, normal(B, 5, D)


@case
def nnx_classifier():
    rngs = nnx.Rngs(0)
    graph, params = nnx.split(nnx.Sequential(nnx.Linear(D, 5, rngs=rngs), nnx.RMSNorm(5, rngs=rngs), nnx.gelu))
    return lambda p, x, y: xent(nnx.merge(graph, p)(x), y).mean(), params, X, Y


@case
def haiku_recurrent_network():
    def forward(ids):
        core = hk.DeepRNN([hk.LSTM(4), jax.nn.relu, hk.GRU(4)])
        outputs, _ = hk.dynamic_unroll(core, hk.Embed(V, 4)(ids.T), core.initial_state(len(ids)))
        return hk.BatchApply(hk.Linear(V))(outputs)

    model = hk.without_apply_rng(hk.transform(forward))
    loss = lambda p, ids: -jnp.sum(nn.one_hot(ids.T, V) * nn.log_softmax(model.apply(p, ids))) / ids.size
    return loss, jax.jit(model.init)(KEY, IDS), IDS


@case
def haiku_convolutions():
    layers = lambda: [hk.Conv2D(4, 3), hk.AvgPool((2, 2, 1), (2, 2, 1), "SAME"), hk.Flatten(), hk.nets.MLP([5, 3])]
    model = hk.without_apply_rng(hk.transform(lambda x: hk.Sequential(layers())(x)))
    return lambda p, x, y: xent(model.apply(p, x), y).sum() / y.shape[0], jax.jit(model.init)(KEY, IMAGES), IMAGES, Y


def equinox(model, one, *batch):
    params, static = eqx.partition(model, eqx.is_array)
    return lambda p, *xs: jnp.mean(jax.vmap(lambda *x: one(eqx.combine(p, static), *x))(*xs)), params, *batch


@case
def equinox_cnn():
    layers = [
        eqx.nn.Conv2d(4, 2, 2, key=KEY),
        eqx.nn.MaxPool2d(2),
        eqx.nn.Lambda(jnp.ravel),
        eqx.nn.Linear(4, 3, key=KEY),
    ]
    return equinox(eqx.nn.Sequential(layers), lambda m, x, y: -nn.log_softmax(m(x))[y], IMAGES, Y)


@case
def equinox_attention_with_checks():
    def one(m, ids):
        h = jax.vmap(m[0])(eqx.error_if(ids, ids < 0, "a negative id"))
        return (m[1](h, h, h) ** 2).sum()

    return equinox((eqx.nn.Embedding(V, D, key=KEY), eqx.nn.MultiheadAttention(2, D, key=KEY)), one, IDS)


@case
def equinox_check_of_the_whole_batch():
    return lambda w, x: jnp.tanh(eqx.error_if(x, jnp.isnan(x).any(), "NaN") @ w).mean(), LM["w"], X


def solved(solve):
    return equinox(LM["w"] / 2, lambda w, y: (solve(w, y) ** 2).sum(), X)


def neural_ode(solver, **options):
    field = diffrax.ODETerm(lambda t, y, w: jnp.tanh(y @ w))
    return solved(
        lambda w, y: diffrax.diffeqsolve(field, solver, 0.0, 1.0, 0.25, y, args=w, max_steps=16, **options).ys
    )


LOSSES |= {
    "diffrax, fixed steps": lambda: neural_ode(diffrax.Heun(), saveat=diffrax.SaveAt(ts=jnp.array([0.5, 1.0]))),
    "diffrax, adaptive": lambda: neural_ode(diffrax.Tsit5(), stepsize_controller=diffrax.PIDController(1e-2, 1e-2)),
    "diffrax, backsolve": lambda: neural_ode(diffrax.Heun(), adjoint=diffrax.BacksolveAdjoint()),
    "a spline": lambda: solved(lambda w, y: jnp.interp(y @ w, jnp.linspace(-3, 3, 5), w[0, :5])),
    "a batch of matrix exponentials": lambda: (
        lambda p, x: jax.scipy.linalg.expm((x @ p["w"]).reshape(-1, 2, 4)[..., :2]).mean(),
        LM,
        X,
    ),
    "ranking": lambda: (lambda p, x: optax.losses.ranking_softmax_loss(x @ p["w"], x**2), LM, X),
    "ranking of padded lists": lambda: (
        lambda p, x: optax.losses.ranking_softmax_loss(x @ p["w"], x**2, where=x > -1),
        LM,
        X,
    ),
    "odeint": lambda: solved(
        lambda w, y: odeint(lambda y, t, w: jnp.tanh(y @ w), y, jnp.arange(2.0), w, rtol=1e-6, atol=1e-6)
    ),
    "conjugate gradients": lambda: solved(lambda w, y: jax.scipy.sparse.linalg.cg(lambda v: v + w @ (w.T @ v), y)[0]),
    "a Newton solver": lambda: solved(
        lambda w, y: (
            optimistix.root_find(
                lambda z, a: z - jnp.tanh(z @ a[0] + a[1]), optimistix.Newton(1e-4, 1e-4), y, args=(w, y)
            ).value
        )
    ),
}
COUNTED = {"linen_transformer_over_padded_tokens", "flattened_tokens_with_an_ignored_label"}
COUNTED |= {"cross_entropy_in_chunks_of_time", "cross_entropy_in_chunks_of_flat_tokens"}


@pytest.mark.parametrize("name", LOSSES)
def test_it_is_accepted_and_its_gradient_is_the_mean_of_the_examples(name):
    loss, *args = LOSSES[name]()
    each, whole = jax.jit(lambda *args: (perex.per_example_grad(loss)(*args), jax.grad(loss)(*args)))(*args)
    weights = MASK.sum(1) / MASK.sum() if name in COUNTED else np.full(B, 1 / B)
    np.testing.assert_allclose(weights @ matrix(double(each)), flat(whole), atol=1e-4 * np.abs(flat(whole)).max())


def variational(p, x, *, key):
    mean, log_variance = jnp.split(x @ p["w"], 2, -1)
    z = mean + jnp.exp(log_variance / 2) * jax.random.normal(key, mean.shape)
    divergence = -0.5 * jnp.sum(1 + log_variance - mean**2 - jnp.exp(log_variance), -1)
    return ((z @ p["w"][:4] - x) ** 2).sum(-1).mean() + divergence.mean()


def diffusion(p, x, *, key):
    def one(x, key):
        first, second = jax.random.split(key)
        level, noise = (
            jnp.linspace(0.1, 0.9, 9)[jax.random.randint(first, (), 0, 9)],
            jax.random.normal(second, x.shape),
        )
        return (((level * x + (1 - level) * noise) @ p["w"] - noise) ** 2).mean()

    return jax.vmap(one)(x, jax.random.split(key, len(x))).mean()


def dropped_paths_and_sampled_actions(p, x, *, key):
    kept = jax.random.bernoulli(key, 0.9, (len(x), 1)) * jax.random.beta(key, 2.0, 2.0, (len(x), 1))
    logits = x + kept * jnp.tanh(x @ p["w"])
    return -xent(logits, jax.random.categorical(jax.random.fold_in(key, 1), logits)).mean()


def masked_patches(p, x, *, key):
    visible = jnp.argsort(jax.random.uniform(key, x.shape), 1)[:, :4]
    return ((jnp.take_along_axis(x, visible, 1) @ p["w"][:4] - x) ** 2).mean()


@pytest.mark.parametrize("loss", [variational, diffusion, dropped_paths_and_sampled_actions, masked_patches])
def test_losses_that_draw_random_numbers(loss):
    perex.testing.check_grads(loss, LM, X, key=KEY, finite_differences=False)


def test_shuffling_the_batch_is_mixing():
    mixup = lambda p, x, *, key: jnp.tanh((x + x[jax.random.permutation(key, len(x))]) @ p["w"]).mean()
    with pytest.raises(ValueError, match="mixes examples"):
        perex.per_example_grad(mixup)(LM, X, key=KEY)
