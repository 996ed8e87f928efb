"""Opacus's clipped sum on PyTorch models of the same shapes, with random weights. GPT-2's head is not tied."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from opacus import GradSampleModule
from opacus.grad_sample import GradSampleModuleFastGradientClipping
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.gpu import models
from benchmarks.jobs import MAX_NORM
from benchmarks.torch_peers import DEVICE, clipped_by_ghost, clipped_by_hooks, synchronised

MODES = ("ghost", "hooks")


class _Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv, self.out = nn.Sequential(nn.LayerNorm(768), nn.Linear(768, 2304)), nn.Linear(768, 768)
        self.mlp = nn.Sequential(nn.LayerNorm(768), nn.Linear(768, 3072), nn.GELU("tanh"), nn.Linear(3072, 768))

    def forward(self, x: Tensor) -> Tensor:
        heads = self.qkv(x).unflatten(-1, (3, 12, 64)).permute(2, 0, 3, 1, 4)
        x = x + self.out(functional.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class _GPT2(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.places = nn.Embedding(50304, 768), nn.Embedding(1024, 768)
        self.rest = nn.Sequential(*(_Block() for _ in range(12)), nn.LayerNorm(768), nn.Linear(768, 50304, bias=False))

    def forward(self, ids: Tensor) -> Tensor:
        return self.rest(self.tokens(ids) + self.places(torch.arange(ids.shape[1], device=ids.device).expand_as(ids)))


def _activate(width: int) -> nn.Module:
    return nn.Sequential(nn.GroupNorm(16, width), nn.ReLU())


class _Residual(nn.Module):
    def __init__(self, before: int, width: int, stride: int) -> None:
        super().__init__()
        self.first, self.skip = _activate(before), before != width and nn.Conv2d(before, width, 1, stride, bias=False)
        self.rest = nn.Sequential(
            nn.Conv2d(before, width, 3, stride, 1, bias=False),
            _activate(width),
            nn.Conv2d(width, width, 3, 1, 1, bias=False),
        )

    def forward(self, x: Tensor) -> Tensor:
        h = self.first(x)
        return (self.skip(h) if self.skip else x) + self.rest(h)


def _wide_resnet() -> nn.Module:
    stages = (16, 64, 1), (64, 64, 1), (64, 128, 2), (128, 128, 1), (128, 256, 2), (256, 256, 1)
    head = _activate(256), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(256, 10)
    return nn.Sequential(nn.Conv2d(3, 16, 3, 1, 1, bias=False), *(_Residual(*stage) for stage in stages), *head)


def _mlp() -> nn.Module:
    hidden = (layer for width in (1024, 4096, 4096, 4096) for layer in (nn.Linear(width, 4096), nn.ReLU()))
    return nn.Sequential(*hidden, nn.Linear(4096, 10))


MODELS = {"gpt2": _GPT2, "gpt2-long": _GPT2, "wrn": _wide_resnet, "mlp": _mlp}


@dataclass
class Step:
    model: str
    dtype: str
    mode: str
    batch: int | None

    def figures(self, median_ms: Callable[[Callable[[], Any]], float]) -> dict[str, float]:
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = True  # as JAX does by default
        work, model = models.WORKLOADS[self.model](None), MODELS[self.model]().to(DEVICE)
        shape = (self.batch or work.batches[1], *reversed(work.shape))
        x = torch.randint(work.ids, shape, device=DEVICE) if work.ids else torch.randn(shape, device=DEVICE)
        y = x if work.ids else torch.randint(10, shape[:1], device=DEVICE)
        if self.mode == "ghost":
            wrapped = GradSampleModuleFastGradientClipping(model, loss_reduction="sum", max_grad_norm=MAX_NORM)
        else:
            wrapped = GradSampleModule(model, loss_reduction="sum")
        clipped = clipped_by_ghost if self.mode == "ghost" else clipped_by_hooks

        def run() -> Any:
            with torch.autocast(DEVICE, torch.bfloat16, enabled=self.dtype == "bf16"):
                return clipped("clip", wrapped, x, y)

        if DEVICE == "cuda":
            torch.cuda.reset_peak_memory_stats()
        ms = median_ms(synchronised(run))
        return {"ms": ms, "gb": round(torch.cuda.max_memory_allocated() / 1e9, 2)}
