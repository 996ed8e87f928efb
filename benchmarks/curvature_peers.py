"""curvlinops on the benchmark's MLP and CNN, and a check that its KFAC is that of perex."""

from typing import Any

import numpy as np
import torch
from curvlinops import EKFACLinearOperator, KFACLinearOperator

import perex
from benchmarks.models import WORKLOADS, Problem
from benchmarks.timing import Contender
from benchmarks.torch_peers import build


def _operator(kind: Any, problem: Problem, fisher_type: str) -> Any:
    model, x, y = build(problem)
    options = {"check_deterministic": False, "num_data": len(x), "num_per_example_loss_terms": 1}
    return kind(
        model, torch.nn.CrossEntropyLoss(), list(model.parameters()), [(x, y)], fisher_type=fisher_type, **options
    )


def check(problem: Problem) -> None:
    """Compares the exact factors by their spectra, which do not depend on how each library orders its weights."""
    theirs = _operator(KFACLinearOperator, problem, "type-2")
    theirs.compute_kronecker_factors()
    factors = [*theirs._input_covariances.values(), *theirs._gradient_covariances.values()]
    ours = perex.kfac(problem.apply({}), "categorical")(problem.args[0], problem.args[2])
    spectra = [np.linalg.eigvalsh(np.asarray(mean.value[0], "f8")) for mean in ours.means if mean.value.ndim == 3]
    for expected in (np.linalg.eigvalsh(np.asarray(x, "f8")) for x in factors):
        nearest = min((x for x in spectra if len(x) == len(expected)), key=lambda x: abs(x - expected).max())
        np.testing.assert_allclose(nearest, expected, atol=1e-4 * expected[-1])


def peers(name: str) -> dict[str, Contender]:
    problem = Problem.build(name, WORKLOADS[name].batches[1])
    check(Problem.build(name, 8))
    kfac, ekfac = (_operator(kind, problem, "mc") for kind in (KFACLinearOperator, EKFACLinearOperator))
    ekfac.compute_kronecker_factors()
    ekfac.compute_eigenvalue_correction()  # finds the eigenvectors, which later calls keep
    return {
        "curvlinops, KFAC factors": Contender(kfac.compute_kronecker_factors),
        "curvlinops, EKFAC pass": Contender(ekfac.compute_eigenvalue_correction),
    }
