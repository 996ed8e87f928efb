"""The PyTorch peers, on copies of the four main models with the same weights."""

import importlib.util
import itertools
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.jobs import MAX_NORM
from benchmarks.models import Problem
from benchmarks.timing import Contender

DEVICE = "cuda" if jax.default_backend() == "gpu" else "cpu"
MODELS = ("mlp", "cnn", "gpt", "bag")
warnings.filterwarnings("ignore", module="torch|opacus|backpack")
warnings.filterwarnings("ignore", "Full backward hook")


def _layer(params: dict[str, Any], name: str) -> nn.Module:
    arrays = {
        key.removeprefix(f"{name}/"): torch.tensor(np.asarray(x))
        for key, x in params.items()
        if key.startswith(f"{name}/")
    }
    if "embedding" in arrays:
        return nn.Embedding.from_pretrained(arrays["embedding"], freeze=False)
    if "scale" in arrays:
        layer, weight = nn.LayerNorm(len(arrays["scale"]), 1e-6), arrays["scale"]
    elif arrays["kernel"].ndim == 4:
        layer, weight = nn.Conv2d(*arrays["kernel"].shape[2:], 3, padding=1), arrays["kernel"].permute(3, 2, 0, 1)
    else:
        layer, weight = nn.Linear(*arrays["kernel"].shape), arrays["kernel"].T
    layer.load_state_dict({"weight": weight, "bias": arrays["bias"]})
    return layer


class _Mean(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.mean(1)


class _GPT(nn.Module):
    def __init__(self, params: dict[str, Any]) -> None:
        super().__init__()
        self.tokens, self.places, self.norm = (_layer(params, name) for name in ("Embed_0", "Embed_1", "LayerNorm_0"))
        names = "LayerNorm_0", "q", "k", "v", "out", "LayerNorm_1", "Dense_1", "Dense_0"
        self.blocks = nn.ModuleList(
            nn.ModuleList(_layer(params, f"Block_{i}/{name}") for name in names) for i in range(4)
        )
        self.head = nn.Linear(*self.tokens.weight.shape[::-1], bias=False)
        self.head.weight = self.tokens.weight

    def forward(self, ids: Tensor) -> Tensor:
        x = self.tokens(ids) + self.places(torch.arange(ids.shape[1], device=ids.device).expand_as(ids))
        for first, *qkv, out, second, up, down in self.blocks:
            h = first(x)
            heads = (layer(h).unflatten(-1, (4, -1)).transpose(1, 2) for layer in qkv)
            x = x + out(functional.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2))
            x = x + down(functional.gelu(up(second(x)), approximate="tanh"))
        return self.head(self.norm(x))


def build(problem: Problem) -> tuple[nn.Module, Tensor, Tensor]:
    params, _, x, y = problem.args
    x, y, layers = torch.tensor(np.asarray(x)), torch.tensor(np.asarray(y)).long(), []
    if problem.name == "gpt":
        return _GPT(params).to(DEVICE), x.to(DEVICE), y.to(DEVICE)
    if problem.name == "bag":
        layers = [_layer(params, "Embed_0"), _Mean()]
    names = sorted({key.split("/")[0] for key in params if key.startswith("Dense")})
    if problem.name == "cnn":
        x, names = x.permute(0, 3, 1, 2).contiguous(), names[::-1]  # Flax numbers the outer call first
        layers = [m for i in range(3) for m in (_layer(params, f"Conv_{i}"), nn.ReLU(), nn.AvgPool2d(2))] + [
            nn.Flatten()
        ]
        kernel = params[f"{names[0]}/kernel"]
        params = params | {f"{names[0]}/kernel": kernel.reshape(16, 128, -1).swapaxes(0, 1).reshape(kernel.shape)}
    layers += [m for name in names for m in (_layer(params, name), nn.ReLU())][:-1]
    return nn.Sequential(*layers).to(DEVICE), x.to(DEVICE), y.to(DEVICE)


def _summed_loss(logits: Tensor, y: Tensor) -> Tensor:
    return functional.cross_entropy(logits.flatten(0, -2), y.flatten(), reduction="sum") / y[0].numel()


def _finish(job: str, grads: list[Tensor]) -> Any:
    if job == "dense":
        return grads
    norms = torch.stack([g.flatten(1).norm(dim=1) for g in grads]).norm(dim=0)
    return norms if job == "norms" else [torch.tensordot((MAX_NORM / norms).clamp(max=1), g, 1) for g in grads]


def _func(job: str, model: nn.Module, x: Tensor, y: Tensor) -> Callable[[], Any]:
    params = {name: p.detach() for name, p in model.named_parameters()}
    grad = torch.func.grad(lambda p, x, y: _summed_loss(torch.func.functional_call(model, p, x[None]), y[None]))
    return lambda: _finish(job, list(torch.vmap(grad, (None, 0, 0))(params, x, y).values()))


def clipped_by_hooks(job: str, wrapped: nn.Module, x: Tensor, y: Tensor) -> Any:
    wrapped.zero_grad(set_to_none=True)
    _summed_loss(wrapped(x), y).backward()
    return _finish(job, [p.grad_sample for p in wrapped.parameters()])


def clipped_by_ghost(job: str, wrapped: Any, x: Tensor, y: Tensor) -> Any:
    wrapped.zero_grad(set_to_none=True)
    losses = functional.cross_entropy(wrapped(x).flatten(0, -2), y.flatten(), reduction="none").view(len(x), -1).mean(1)
    losses.sum().backward(retain_graph=job == "clip")
    if job == "norms":
        return wrapped.get_norm_sample()
    scales = wrapped.get_clipping_coef()
    wrapped._module.zero_grad(set_to_none=True)
    wrapped.disable_hooks()
    (losses * scales).sum().backward()
    wrapped.enable_hooks()
    return [p.grad for p in wrapped.parameters()]


def _hooks(job: str, model: nn.Module, x: Tensor, y: Tensor) -> Callable[[], Any]:
    from opacus import GradSampleModule

    return partial(clipped_by_hooks, job, GradSampleModule(model, loss_reduction="sum"), x, y)


def _ghost(job: str, model: nn.Module, x: Tensor, y: Tensor) -> Callable[[], Any]:
    from opacus.grad_sample import GradSampleModuleFastGradientClipping

    wrapped = GradSampleModuleFastGradientClipping(model, loss_reduction="sum", max_grad_norm=MAX_NORM)
    return partial(clipped_by_ghost, job, wrapped, x, y)


_EXTENSIONS = {
    "dense": ("BatchGrad", "grad_batch"),
    "norms": ("BatchL2Grad", "batch_l2"),
    "variance": ("Variance", "variance"),
    "fisher": ("DiagGGNExact", "diag_ggn_exact"),
    "sampled": ("DiagGGNMC", "diag_ggn_mc"),
}


def _backpack(job: str, model: nn.Module, x: Tensor, y: Tensor) -> Callable[[], Any]:
    from backpack import backpack, extend, extensions

    extension, field = _EXTENSIONS[job]
    model, loss = extend(model), extend(nn.CrossEntropyLoss(reduction="mean" if "ggn" in field else "sum"))

    def run() -> Any:
        model.zero_grad(set_to_none=True)
        with backpack(getattr(extensions, extension)()):
            loss(model(x), y).backward()
        found = [getattr(p, field) for p in model.parameters()]
        return sum(found).sqrt() if job == "norms" else found

    return run


def synchronised(run: Callable[[], Any]) -> Callable[[], Any]:
    def finished() -> Any:
        result = run()
        if DEVICE == "cuda":
            torch.cuda.synchronize()
        return result

    return finished


def contender(run: Callable[[], Any]) -> Contender:
    finished = synchronised(run)
    if DEVICE == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        finished()
        return Contender(finished, torch.cuda.max_memory_allocated() - before)
    with torch.profiler.profile(profile_memory=True) as profile:
        run()
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return Contender(run, max(itertools.accumulate(event.nbytes() for event in events)))


def peers(problem: Problem, job: str, *, dense_fits: bool) -> dict[str, Contender]:
    makers, name = {}, problem.name
    if name in MODELS and job in ("dense", "norms", "clip"):
        if DEVICE == "cuda" and dense_fits:
            makers["torch.func"] = _func
        if importlib.util.find_spec("opacus"):
            # Ghost clipping is far quicker wherever dense gradients are large, but it refuses tied weights.
            hooks = dense_fits and (job == "dense" or name in ("cnn", "gpt"))
            makers |= {"Opacus hooks": _hooks} if hooks else {}
            makers |= {"Opacus ghost": _ghost} if job != "dense" and name != "gpt" else {}
    if name in ("mlp", "cnn") and job in _EXTENSIONS and importlib.util.find_spec("backpack"):
        makers["BackPACK"] = _backpack
    return {peer: contender(make(job, *build(problem))) for peer, make in makers.items()}
