"""Norms, clipping and a sampled Fisher diagonal for pretrained DistilGPT2: `python -m benchmarks.gpt2`."""

import argparse
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from huggingface_hub import hf_hub_download
from jax import Array
from safetensors.numpy import load_file
from sklearn import datasets
from tokenizers import Tokenizer

import perex
from benchmarks.timing import interleave, jitted, record

NAME, BATCH, LENGTH = "distilbert/distilgpt2", 32, 32
VOCABULARY, WIDTH, HEADS, LAYERS = 50257, 768, 12, 6


class Block(nnx.Module):
    """The attributes have the checkpoint's names."""

    def __init__(self, rngs: nnx.Rngs) -> None:
        self.ln_1, self.ln_2 = (nnx.LayerNorm(WIDTH, epsilon=1e-5, rngs=rngs) for _ in range(2))
        self.attn = nnx.Dict(c_attn=nnx.Linear(WIDTH, 3 * WIDTH, rngs=rngs), c_proj=nnx.Linear(WIDTH, WIDTH, rngs=rngs))
        self.mlp = nnx.Dict(
            c_fc=nnx.Linear(WIDTH, 4 * WIDTH, rngs=rngs), c_proj=nnx.Linear(4 * WIDTH, WIDTH, rngs=rngs)
        )

    def __call__(self, x: Array) -> Array:
        q, k, v = jnp.split(self.attn.c_attn(self.ln_1(x)).reshape(*x.shape[:2], 3 * HEADS, -1), 3, axis=2)
        x += self.attn.c_proj(jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape))
        return x + self.mlp.c_proj(nnx.gelu(self.mlp.c_fc(self.ln_2(x))))


class GPT2(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.wte, self.wpe = nnx.Embed(VOCABULARY, WIDTH, rngs=rngs), nnx.Embed(1024, WIDTH, rngs=rngs)
        self.h = nnx.List([Block(rngs) for _ in range(LAYERS)])
        self.ln_f = nnx.LayerNorm(WIDTH, epsilon=1e-5, rngs=rngs)

    def __call__(self, ids: Array) -> Array:
        x = self.wte(ids) + self.wpe(jnp.arange(ids.shape[1]))
        for block in self.h:
            x = block(x)
        return self.wte.attend(self.ln_f(x))


def pretrained() -> GPT2:
    model, stored = nnx.eval_shape(lambda: GPT2(nnx.Rngs(0))), load_file(hf_hub_download(NAME, "model.safetensors"))
    for (*path, leaf), variable in nnx.to_flat_state(nnx.state(model)):
        variable.set_value(
            jnp.asarray(stored[".".join(["transformer", *map(str, path), "bias" if leaf == "bias" else "weight"])])
        )
    return model


def tokens(texts: list[str], length: int) -> np.ndarray:
    """`[texts, length]`. A short text is repeated to fill its row."""
    tokenizer = Tokenizer.from_file(hf_hub_download(NAME, "tokenizer.json")).compile()
    return np.array([np.resize(tokenizer.encode(text + "\n").ids, length) for text in texts])


def text() -> Array:
    """English prose that is at hand: the descriptions of scikit-learn's data sets."""
    loaders = datasets.load_digits, datasets.load_iris, datasets.load_wine, datasets.load_diabetes
    prose = " ".join(word for load in loaders for word in load().DESCR.split() if any(map(str.isalpha, word)))
    return jnp.asarray(tokens([prose], BATCH * (LENGTH + 1))).reshape(BATCH, -1)


def loss(model: GPT2, ids: Array) -> Array:
    return optax.softmax_cross_entropy_with_integer_labels(model(ids[:, :-1]), ids[:, 1:]).mean()


def check(model: GPT2, ids: Array, contenders: dict[str, Any]) -> dict[str, float]:
    """Relative errors against `jax.grad` of single examples."""
    grads = [jax.jit(jax.grad(loss))(model, ids[i : i + 1]) for i in range(3)]
    norms = np.array(
        [np.sqrt(sum(np.sum(np.square(x, dtype="f8")) for x in jax.device_get(jax.tree.leaves(g)))) for g in grads]
    )
    expected = jax.tree.leaves(
        jax.tree.map(lambda *parts: sum(x / max(n, 1) for x, n in zip(parts, norms, strict=True)), *grads)
    )
    got = jax.tree.leaves(perex.clipped_grad(loss, max_norm=1.0)(model, ids[:3]))
    errors = {
        "norms": float(np.abs(contenders["norms"].run()[:3] / norms - 1).max()),
        "clip": float(optax.tree.norm(optax.tree.sub(got, expected)) / optax.tree.norm(expected)),
    }
    assert max(errors.values()) < 1e-3, errors
    assert 0 < optax.tree.sum(contenders["sampled Fisher"].run()) < np.inf
    return errors


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--record", action="store_true", help="store the figures in results.json")
    options, model, ids = parser.parse_args(), pretrained(), text()
    print(f"{optax.tree.size(model):,} parameters, loss {loss(model, ids[:4]):.2f}")
    fisher = perex.fisher_diag(lambda model, ids: model(ids[:, :-1]), "categorical", samples=1)
    jobs = {
        "jax.grad": jax.grad(loss),
        "norms": perex.per_example_grad_norm(loss),
        "clip": perex.clipped_grad(loss, max_norm=1.0),
        "sampled Fisher": lambda model, ids: fisher(model, ids, sample_key=jax.random.key(0)),
    }
    contenders = {name: jitted(job, model, ids) for name, job in jobs.items()}
    errors, figures = check(model, ids, contenders), interleave(contenders, seconds=8)
    for name, error in errors.items():
        figures[name]["error"] = float(f"{error:.1g}")
    print(*figures.items(), sep="\n")
    if options.record:
        record("gpt2", {NAME: figures})


if __name__ == "__main__":
    main()
