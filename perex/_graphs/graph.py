"""A jaxpr with its calls inlined, in a shape that is easy to analyse and to run."""

import itertools
import math
import os
import sysconfig
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from types import CodeType
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, Literal, Primitive
from jax.extend.core import primitives as prims

from perex._graphs.compat import opened, scan_counts

_INTERNAL = (os.path.dirname(jax.__file__) + os.sep, os.path.dirname(os.path.dirname(__file__)) + os.sep)
KNOWN = (int, float, complex, np.generic, np.ndarray)  # constants whose value can be read while tracing
_INSTALLED = (sysconfig.get_path("purelib"), sysconfig.get_path("stdlib"))
STAGED_CALL = "perex"  # the primitive of `staging.py`, which holds its steps as `jit` does
_WAKING_BYTES = 40_000  # moving so many takes as long as waking a CPU's threads
NOMINAL_LENGTH = 128  # stands in for a symbolic length wherever perex weighs a cost


def nominal(shape: Sequence[Any]) -> tuple[int, ...]:
    return tuple(NOMINAL_LENGTH if jax.export.is_symbolic_dim(n) else n for n in shape)


@dataclass(eq=False, slots=True)
class Value:
    aval: Any
    constant: Any = None

    @property
    def shape(self) -> tuple[int, ...]:
        return getattr(self.aval, "shape", ())

    @property
    def nbytes(self) -> int:
        size = math.prod(self.shape)
        size = size if isinstance(size, int) else math.prod(nominal(self.shape))
        return size * getattr(getattr(self.aval, "dtype", None), "itemsize", 0)


@dataclass(eq=False)
class Step:
    primitive: Primitive
    params: dict[str, Any]
    inputs: list[Value]
    outputs: list[Value]
    eqn: JaxprEqn
    site: Any  # where the user's code asked for it

    @cached_property
    def body(self) -> "Graph":
        """A scan's body."""
        return inline(self.params["jaxpr"])

    @cached_property
    def branches(self) -> list["Graph"]:
        """Those of a `cond`."""
        return [inline(branch) for branch in self.params["branches"]]

    def remembered(self, question: Callable[["Step"], Any]) -> Any:
        """`question(self)`, asked only once."""
        answers = vars(self).setdefault("_answers", {})
        return answers[question] if question in answers else answers.setdefault(question, question(self))

    def bind(self, args: Sequence[Any]) -> list[Any]:
        source = self.eqn.source_info
        names = source_info_util.current_name_stack() + source.name_stack
        with source_info_util.user_context(self.site.traceback, name_stack=names), self.eqn.ctx.manager:
            out = self.primitive.bind(*args, **self.primitive.get_bind_params(self.params))
        return out if self.primitive.multiple_results else [out]

    def frames(self) -> list[Any]:
        """The call stack outside JAX and perex, innermost first."""
        frames = self.site.traceback.frames if self.site.traceback else []
        return [frame for frame in frames if not frame.file_name.startswith(_INTERNAL)]

    def place(self, source: Any) -> Hashable:
        """The innermost expression outside JAX and perex on the call stack of `source`."""
        return _users_expression(source)

    def is_inside(self, function: str) -> bool:
        """Whether the user's code made this step by calling a function of `jax.numpy` by that name."""
        frames = self.site.traceback.frames if self.site.traceback else []
        called = list(itertools.takewhile(lambda frame: frame.file_name.startswith(_INTERNAL), frames))
        named = [frame.function_name for frame in called if f"{os.sep}numpy{os.sep}" in frame.file_name]
        return function in named and all(function in name or "meth" in name for name in named)

    def where(self) -> str:
        """The user's line, and the library layer that it called."""
        frames = self.frames()
        own = next((i for i, f in enumerate(frames) if not f.file_name.startswith(_INSTALLED)), 0)
        layers = [f.function_name.split(".")[0] for f in frames[:own] if f.function_name.endswith(".__call__")]
        line = f"{os.path.basename(frames[own].file_name)}:{frames[own].line_num}" if frames else "an unknown line"
        scope = [part for part in str(self.site.name_stack).split("/") if part and "(" not in part]
        module = "/".join(scope) or (layers[0] if layers else "")
        return f"{module} ({line})" if module else line


Bind = Callable[[Step, list[Any]], Sequence[Any]]  # runs a step on its operands


@dataclass(eq=False)
class Graph:
    inputs: list[Value]
    steps: list[Step] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)

    def __call__(self, *args: Any, bind: Bind = Step.bind) -> list[Any]:
        return evaluate(self.steps, dict(zip(self.inputs, args, strict=True)), self.outputs, bind)

    @cached_property
    def uses(self) -> dict[Value, list[tuple[Step, int]]]:
        """The steps that read each value, and at which of their operands."""
        found: dict[Value, list[tuple[Step, int]]] = {}
        for step in self.steps:
            for place, v in enumerate(step.inputs):
                found.setdefault(v, []).append((step, place))
        return found

    def dependents(self, sources: Iterable[Value], *, collectives: bool = False) -> set[Value]:
        """The values that may change with `sources`, or with the place along a named axis."""
        found = set(sources)
        for step in self.steps:
            if step.primitive is lax.optimization_barrier_p:
                found.update(out for x, out in zip(step.inputs, step.outputs, strict=True) if x in found)
            elif step.primitive is prims.scan_p and not step.eqn.effects:
                found.update(_scan_dependents(step, found))
            elif step.primitive is prims.cond_p and not step.eqn.effects and step.inputs[0] not in found:
                for branch in step.branches:
                    reached = branch.dependents(passed_in(found, step.inputs[1:], branch))
                    found.update(out for out, v in zip(step.outputs, branch.outputs, strict=True) if v in reached)
            elif not found.isdisjoint(step.inputs) or (collectives and step.eqn.effects):
                found.update(step.outputs)
        return found

    def peak_bytes(self, counted: set[Value], *, without: Collection[int] = ()) -> int:
        """The most memory that the `counted` values take at once, if steps run in order.

        Inside a scan, values of the sizes `without` are left out.
        """
        live, peak = set(self.outputs), 0

        def size(values: Iterable[Value]) -> int:
            return sum(v.nbytes for v in values if v in counted)

        total = size(live)
        for step in reversed(self.steps):
            fresh = set(step.inputs) - live
            inner = 0
            if step.primitive is prims.scan_p and size(step.outputs):
                body = step.body
                own = passed_in(counted, step.inputs, body)
                inner = body.peak_bytes({v for v in body.dependents(own) if v.nbytes not in without}, without=without)
            peak = max(peak, total + inner)
            total += size(fresh) - size(live.intersection(step.outputs))
            live.difference_update(step.outputs)
            live.update(fresh)
        return max(peak, total)

    def fixed_bytes(self, varying: set[Value]) -> int:
        """What a run costs however few examples it has, as bytes that take as long to move.

        Each product reads its weights, and each kernel that XLA shares among threads has to wake them.
        """
        total = 0
        for step in self.steps:
            if varying.isdisjoint(step.inputs):
                continue
            if step.primitive is prims.scan_p:
                own = [*passed_in(varying, step.inputs, step.body), *scan_parts(step, step.body.inputs).carry]
                total += step.params["length"] * step.body.fixed_bytes(step.body.dependents(own))
            elif step.primitive in (prims.dot_general_p, prims.conv_general_dilated_p):
                total += _WAKING_BYTES + sum(v.nbytes for v in step.inputs if v not in varying)
        return total


class ScanParts(NamedTuple):
    """A scan's operands, or its body's inputs."""

    constants: list[Any]
    carry: list[Any]
    sliced: list[Any]


def scan_parts(step: Step, operands: Sequence[Any]) -> ScanParts:
    constants, carried = scan_counts(step.params)
    end = constants + carried
    return ScanParts(list(operands[:constants]), list(operands[constants:end]), list(operands[end:]))


def passed_in(marked: Collection[Value], operands: Sequence[Value], body: Graph) -> set[Value]:
    """The inputs of `body` whose operands are marked."""
    return {inner for inner, outer in zip(body.inputs, operands, strict=True) if outer in marked}


def dependents_in_scan(step: Step, marked: Collection[Value]) -> set[Value]:
    """The values of a scan's body that may change with its marked operands, at any of its steps."""
    body = step.body
    sources, starts = passed_in(marked, step.inputs, body), scan_parts(step, body.inputs).carry
    while True:
        reached = body.dependents(sources)
        fresh = {start for start, end in zip(starts, body.outputs, strict=False) if end in reached} - sources
        if not fresh:
            return reached
        sources |= fresh


def _scan_dependents(step: Step, found: set[Value]) -> list[Value]:
    """Output by output, as `vmap` sees it: a mask that a scan stacks is still the same for all examples."""
    reached, starts = dependents_in_scan(step, found), scan_parts(step, step.body.inputs).carry
    inside = [*starts, *step.body.outputs[len(starts) :]]
    return [out for out, v in zip(step.outputs, inside, strict=True) if v in reached]


def read(env: dict[Value, Any], values: Iterable[Value]) -> list[Any]:
    return [env.get(v, v.constant) for v in values]


def evaluate(
    steps: Iterable[Step], env: dict[Value, Any], wanted: Iterable[Value], bind: Bind = Step.bind
) -> list[Any]:
    """Runs `steps`, adds their results to `env`, and returns those that are `wanted`."""
    for step in steps:
        env.update(zip(step.outputs, bind(step, read(env, step.inputs)), strict=True))
    return read(env, wanted)


def inline(jaxpr: Any, *, constants_as_inputs: bool = False, rules_too: bool = False, called_at: Any = None) -> Graph:
    """Flattens `jit` and `remat`, and drops what no output needs.

    `rules_too` also flattens calls with custom derivatives, for a graph that is only analysed.
    `called_at` is the site that the steps get if the function is one of JAX's own.
    """
    body, consts = opened(jaxpr)
    graph = Graph([Value(v.aval) for v in body.invars])
    constants = [Value(v.aval, None if constants_as_inputs else c) for v, c in zip(body.constvars, consts, strict=True)]
    calls = {prims.jit_p, prims.closed_call_p, prims.remat_p}
    if rules_too:
        calls |= {prims.custom_jvp_call_p, prims.custom_vjp_call_p}

    def visit(body: Any, operands: list[Value], site: Any) -> list[Value]:
        env = dict(zip([*body.constvars, *body.invars], operands, strict=True))

        def value_of(atom: Any) -> Value:
            return Value(atom.aval, atom.val) if isinstance(atom, Literal) else env[atom]

        for eqn in body.eqns:
            inputs, here = [value_of(v) for v in eqn.invars], site or eqn.source_info
            if eqn.primitive in calls or eqn.primitive.name == STAGED_CALL:
                if eqn.primitive is prims.remat_p:
                    inputs = _behind_barrier(graph, eqn, inputs)
                inner, inner_consts = opened(eqn.params.get("jaxpr") or eqn.params["call_jaxpr"])
                held = [Value(v.aval, c) for v, c in zip(inner.constvars, inner_consts, strict=True)]
                outputs = visit(inner, held + inputs, here if is_jaxs_own(inner) else site)
            else:
                outputs = [Value(v.aval) for v in eqn.outvars]
                graph.steps.append(Step(eqn.primitive, eqn.params, inputs, outputs, eqn, here))
            env.update(zip(eqn.outvars, outputs, strict=True))
        return [value_of(v) for v in body.outvars]

    graph.outputs = visit(body, constants + graph.inputs, called_at if called_at and is_jaxs_own(body) else None)
    if constants_as_inputs:
        graph.inputs = constants + graph.inputs
    graph.steps = needed(graph.steps, graph.outputs)
    return graph


def is_jaxs_own(body: Any) -> bool:
    """The steps of such a function carry no line of the user's, or from JAX's cache that of its first caller."""
    if _INTERNAL[0] in (body.debug_info.func_src_info or ""):
        return True
    return bool(body.eqns) and _users_expression(body.eqns[0].source_info) is None


def _users_expression(source: Any) -> Hashable:
    frames = zip(*source.traceback.raw_frames(), strict=True) if source.traceback else ()
    own = (_expression(code, offset) for code, offset in frames if not code.co_filename.startswith(_INTERNAL))
    return next(own, None)


@lru_cache(maxsize=4096)
def _expression(code: CodeType, offset: int) -> Hashable:
    """Its lines and columns. The offset itself moves when Python specialises a call that has run a few times."""
    return code, next(itertools.islice(code.co_positions(), max(offset, 0) // 2, None))


def needed(steps: Sequence[Step], outputs: Iterable[Value]) -> list[Step]:
    live, kept = set(outputs), []
    for step in reversed(steps):
        if step.eqn.effects or not live.isdisjoint(step.outputs):
            live.update(step.inputs)
            kept.append(step)
    return kept[::-1]


def _behind_barrier(graph: Graph, eqn: JaxprEqn, inputs: list[Value]) -> list[Value]:
    """Keeps XLA from merging a `remat`'s recomputation with the forward pass, as JAX itself does."""
    flags = eqn.params["prevent_cse"]
    flags = flags if isinstance(flags, tuple) else (flags,) * len(inputs)
    held = {x: Value(x.aval) for x, flag in zip(inputs, flags, strict=True) if flag and eqn.params["differentiated"]}
    if held:
        graph.steps.append(Step(lax.optimization_barrier_p, {}, list(held), list(held.values()), eqn, eqn.source_info))
    return [held.get(x, x) for x in inputs]
