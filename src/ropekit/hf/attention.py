"""Makes an attention module of transformers, in text layers or in a tower, rotate with the fused kernel.

Its `forward` calls a global function such as `apply_rotary_pos_emb`. The patched class runs the same code with its own
copy of the globals, in which that name means the kernel. There is no list of families: `patched_class` watches a
weightless copy of the module at work, finds the `Rotation` that gives what the function gave, and then compares the
whole module with and without the patch.
"""

import inspect
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import deepcopy
from functools import cache, partial, update_wrapper, wraps
from itertools import product
from types import CellType, FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from ..patching import norms
from ..patching.probe import Shuffle, agree, input_width, on_cpu, random, stand_in
from ..patching.report import PatchError
from ..patching.rotation import Proxy, RotatingNorm, Rotation, arrange, fitted, pairs_of, run_kernel
from ..patching.subclass import (
    Code,
    code_of,
    contents,
    is_unchanged,
    methods,
    outsider,
    stock_class,
    subclass,
    wrapped_functions,
)

Function = Callable[..., Any]
Arguments = dict[str, Any]
Kind = tuple[Any, ...]
"""What tells one kind of call of a rotation function from another: see `_kind`."""

_ROTATION_NAME = re.compile(r"(vision)?_?apply_\w*(rotary|rope)")
# The parameters of transformers' rotation functions.
_INPUTS = ("q", "k", "x", "xq", "xk", "query", "key", "tensor")
_PARAMETERS = {*_INPUTS, "cos", "sin", "freqs_cis", "freqs_ci", "position_ids", "unsqueeze_dim", "kwargs"}
# A prime that is no model's number of heads, so that the axis of the tokens shows.
_BATCH, _TOKENS = 2, 13
_FUSION = "_ropekit_fusion"


class Sample(NamedTuple):
    """Describes tables that an attention module may be given. Pickles hold the fields in this order."""

    form: str
    pairs: int
    blocks: int = 1
    axes: int = 0
    """The number of coordinates of a tower's patches. 0 for a sequence."""


class _Norms(NamedTuple):
    """The QK norms of a module, all of whose queries and keys go from a norm straight to the rotation."""

    layouts: tuple[tuple[str, str], ...]
    """Each norm's name, and the layout of its result once the heads are split."""
    rotation: Rotation
    head_dim: int
    tables: tuple[tuple[int, int], ...]
    """The numbers of axes and of pairs that the tables may have."""
    settings: frozenset[tuple[str, Any]]
    """The attributes that `forward` reads, which may send it another way."""
    config_settings: frozenset[tuple[str, Any]]


class _Fusion(NamedTuple):
    """All that a patched class is made from."""

    code: Code
    rotations: tuple[tuple[Kind, tuple[Rotation, str]], ...]
    """The rotation and the layout of each kind of call that was compared. Others go to the model's own function."""
    samples: tuple[Sample, ...]
    norms: _Norms | None = None


def patched_class(module: nn.Module, samples: Sequence[Sample]) -> type | None:
    """The module's new class, or None if it does not rotate. Raises `PatchError` with the reason to leave it."""
    stock = stock_class(module)
    fusion = getattr(type(module), _FUSION, None)
    try:
        functions = _checked_functions(stock)
    except PatchError:
        if fusion and is_unchanged(fusion.code):  # Liger came after the first patch
            return type(module)
        raise
    if not functions:
        return None
    with on_cpu():
        twin = stand_in(module)
        configs: dict[int, Any] = {}
        for each in twin.modules():
            if "config" in vars(each):  # the model's attention function may need a GPU
                each.config = deepcopy(each.config, configs)
                each.config._attn_implementation = "eager"
        runs = _watch(twin, functions, samples)
        if not any(run.calls for run in runs):
            return None
        fusion = _Fusion(code_of(stock), _fit(runs), tuple(samples))
        found = _find_norms(twin, runs, dict(fusion.rotations))
        for candidate in (fusion._replace(norms=found), fusion) if found else (fusion,):
            twin.__class__ = cls = _subclass(stock, candidate)
            if fusion.rotations and all(agree(_attempt(twin, run.arguments), run.output) for run in runs):
                return cls
    raise _not_reproduced(stock, next(iter(functions)))


def fused_norms(module: nn.Module) -> list[str]:
    """The names of the norms whose work a patched module's kernel does now."""
    found = getattr(module, _FUSION).norms
    return [name for name, _ in found.layouts if norms.fuses(getattr(module, name))] if found else []


# Whose code it is.


def _called(method: Any) -> dict[str, Function]:
    """The global functions such as `apply_rotary_pos_emb` that `method` calls, even from under decorators."""
    return {
        name: function.__globals__[name]
        for function in wrapped_functions(method)
        for name in function.__code__.co_names
        if _ROTATION_NAME.match(name) and callable(function.__globals__.get(name))
    }


def _checked_functions(stock: type) -> dict[str, Function]:
    """The rotation functions that the class calls. Only transformers' own code is ever run on made-up inputs."""
    inherited = [method for base in stock.__mro__ for method in methods(base).values()]
    functions = {name: own for method in inherited for name, own in _called(method).items()}
    for name, method in methods(stock).items() if functions else ():
        if name != "__init__" and (home := outsider("transformers", method)):
            raise PatchError(f"{stock.__name__}.{name} is code from {home}, which ropekit leaves as it is")
    for name, own in functions.items():
        if home := outsider("transformers", own):
            advice = "apply Liger with rope=False" if home.startswith("liger_kernel") else "put the original back"
            raise PatchError(f"{name} was replaced by code from {home}: to use ropekit's kernel, {advice}")
        if not set(_parameters(own)) <= _PARAMETERS:
            raise _not_reproduced(stock, name)
    return functions


def _not_reproduced(stock: type, function: str) -> PatchError:
    return PatchError(f"the kernel does not reproduce {function}, which {stock.__name__} calls")


def _parameters(function: Function) -> tuple[str, ...]:
    return tuple(inspect.signature(wrapped_functions(function)[-1]).parameters)


# The patched class.


@cache  # Layers and copies share one class, so `torch.compile` compiles it once.
def _subclass(stock: Any, fusion: _Fusion) -> type:
    body: dict[str, Any] = {_FUSION: fusion}
    for name, method in methods(stock).items():
        if functions := _called(method):
            kernels = {called: _replacement(called, own, dict(fusion.rotations)) for called, own in functions.items()}
            body[name] = _patched_method(stock, name, kernels, fusion.code, fusion.norms if name == "forward" else None)
    return subclass(stock, body, "ropekit.hf", "attention", tuple(map(tuple, fusion.samples)))


def _patched_method(stock: type, name: str, kernels: Mapping[str, Function], code: Code, found: _Norms | None) -> Any:
    method = getattr(stock, name)
    rotating = _with_globals(method, kernels)
    skipping = _with_globals(method, _skipping_globals(method)) if found else rotating
    parameters = tuple(inspect.signature(method).parameters)[1:]

    @wraps(method)
    def patched(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if not is_unchanged(code):
            return getattr(stock, name)(self, *args, **kwargs)
        if found and not is_dynamo_compiling():  # a compiler fuses the norm by itself
            proxy = _proxy(self, found, _named(parameters, args, kwargs))
            if proxy is not None:
                return skipping(proxy, *args, **kwargs)
        return rotating(self, *args, **kwargs)

    return patched


def _with_globals(function: Any, names: Mapping[str, Any]) -> Any:
    """A function with the same code that sees `names` in place of its globals. Its Python module stays as it is.

    Its decorators' wrappers are copied too, since their closures hold the original.
    """
    if not isinstance(function, FunctionType) or not _called(function):
        return function

    def copied(cell: CellType) -> CellType:
        held = contents(cell)
        copy = held if held is function else _with_globals(held, names)
        return cell if copy is held else CellType(copy)

    # `__name__` is left out, or `torch.compile` would look the globals up in the original module.
    scope = {name: names.get(name, value) for name, value in function.__globals__.items() if name != "__name__"}
    cells = tuple(map(copied, function.__closure__ or ()))
    copy = FunctionType(function.__code__, scope, function.__name__, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return update_wrapper(copy, function)


def _named(parameters: Sequence[str], args: tuple[Any, ...], kwargs: Arguments) -> Arguments:
    return dict(zip(parameters, args, strict=False), **kwargs) if args else kwargs


def _inputs(given: Arguments) -> tuple[Tensor, ...]:
    return tuple([given[name] for name in _INPUTS if given.get(name) is not None])


def _tables(given: Arguments) -> Any:
    if "freqs_ci" in given:  # Llama 4's tower: (tokens, 1, pairs)
        return given["freqs_ci"].squeeze(1)
    return given["freqs_cis"] if "freqs_cis" in given else (given["cos"], given["sin"])


def _kind(function: str, given: Arguments, xs: tuple[Tensor, ...], tables: Any) -> Kind:
    """The call without its numbers of rows, heads and tokens. `int` makes a compiler's symbolic size a constant."""
    q, k, table = xs[0].shape, xs[-1].shape, (tables[0] if type(tables) is tuple else tables).shape
    sizes = len(xs), len(q), int(q[-1]), len(k), int(k[-1]), len(table), int(table[-1])
    return function, given.get("unsqueeze_dim"), sizes


def _rotated(xs: tuple[Tensor, ...], tables: Any, rotation: Rotation, layout: str) -> Any:
    """The kernel's result for the arguments of a rotation function, or None if their sizes do not fit."""
    q, k, axis = xs[0].shape, xs[-1].shape, layout.index("s")
    if q[axis] != k[axis] or (axis and q[0] != k[0]):
        return None
    pairs = fitted(rotation, pairs_of(rotation, tables), q[0] if axis else 1, q[axis])
    return None if pairs is None else run_kernel(rotation, xs, pairs, layout)


def _replacement(name: str, own: Function, rotations: Mapping[Kind, tuple[Rotation, str]]) -> Function:
    parameters = _parameters(own)

    def rotate(*args: Any, **kwargs: Any) -> Any:
        given = _named(parameters, args, kwargs)
        xs, tables = _inputs(given), _tables(given)
        found = rotations.get(_kind(name, given, xs, tables))
        result = None if found is None else _rotated(xs, tables, *found)
        return own(*args, **kwargs) if result is None else result

    return rotate


def _proxy(module: Any, found: _Norms, given: Arguments) -> Proxy | None:
    """None if this call may take another way through `forward` than the one that was compared."""
    state, x, tables = vars(module), given.get("hidden_states"), given.get("position_embeddings")
    if not state.items() >= found.settings or (
        found.config_settings and not vars(state["config"]).items() >= found.config_settings
    ):
        return None
    if x is None or tables is None or x.ndim + 1 != len(found.layouts[0][1]):
        return None
    rotation, children = found.rotation, state["_modules"]
    pairs = fitted(rotation, pairs_of(rotation, tables), x.shape[0] if x.ndim == 3 else 1, x.shape[-2])
    if pairs is None or (pairs[0].ndim, pairs[0].shape[-1]) not in found.tables:
        return None
    rotating = {}
    for name, layout in found.layouts:
        if children.get(name) is None:
            return None
        rotating[name] = RotatingNorm(children[name], rotation, pairs, layout, found.head_dim)
    return Proxy(module, rotating)


def _skipping_globals(forward: Function) -> dict[str, Any]:
    """The globals for a `forward` whose `self` is a `Proxy`: its queries and keys are rotated already."""

    def skipping(own: Function) -> Function:
        parameters = _parameters(own)
        count = sum(name in _INPUTS for name in parameters)

        def skip(*args: Any, **kwargs: Any) -> Any:
            xs = _inputs(_named(parameters, args, kwargs)) if kwargs else args[:count]
            return xs[0] if len(xs) == 1 else xs

        return skip

    names = {name: skipping(own) for name, own in _called(forward).items()}
    interface = wrapped_functions(forward)[-1].__globals__.get("ALL_ATTENTION_FUNCTIONS")
    return names | {"ALL_ATTENTION_FUNCTIONS": _Interface(interface)}


class _Interface(NamedTuple):
    """Gives attention functions, which may be a user's, the real module in the place of the `Proxy`."""

    functions: Any

    def get_interface(self, *args: Any) -> Function:
        attend = self.functions.get_interface(*args)
        return lambda proxy, *args, **kwargs: attend(proxy._module, *args, **kwargs)


# Watching the stock code.


class _Call(NamedTuple):
    """One call of a rotation function."""

    function: str
    given: Arguments
    result: Any
    sources: tuple[tuple[str, Tensor] | None, ...]
    """For each input that is a submodule's untouched result, perhaps reshaped: the submodule's name and that result."""

    @property
    def kind(self) -> Kind:
        return _kind(self.function, self.given, _inputs(self.given), _tables(self.given))

    def is_reproduced(self, rotation: Rotation, layout: str) -> bool:
        return agree(_rotated(_inputs(self.given), _tables(self.given), rotation, layout), self.result)


class _Run(NamedTuple):
    """One call of the whole module."""

    sample: Sample
    arguments: Arguments
    output: Any
    calls: list[_Call]


def _watch(twin: Any, functions: Mapping[str, Function], samples: Sequence[Sample]) -> list[_Run]:
    """Runs the stock code on each of `_arguments` that it accepts."""
    stock, runs, error = type(twin), [], None
    calls: list[_Call] = []
    results: list[tuple[str, Tensor, int]] = []

    def source(x: Tensor) -> tuple[str, Tensor] | None:
        for name, y, version in reversed(results):
            if (y.data_ptr(), y.numel(), y._version) == (x.data_ptr(), x.numel(), version):
                return (name, y) if next(first for its, first, _ in results if its == name) is y else None
        return None

    def watched(name: str, *args: Any, **kwargs: Any) -> Any:
        own = functions[name]
        given = _named(_parameters(own), args, kwargs)
        result = wrapped_functions(own)[-1](*args, **kwargs)  # and not a GPU kernel from the Hub
        calls.append(_Call(name, deepcopy(given), deepcopy(result), tuple(map(source, _inputs(given)))))
        return result

    def noted(name: str, forward: Function, *args: Any, **kwargs: Any) -> Any:
        if isinstance(y := forward(*args, **kwargs), Tensor):
            results.append((name, y, y._version))
        return y

    children = {name: child for name, child in twin.named_children() if not isinstance(child, Shuffle)}
    for name, child in children.items():
        child.forward = partial(noted, name, child.forward)
    spies = {name: partial(watched, name) for name in functions}
    twin.__class__ = type(stock.__name__, (stock,), {key: _with_globals(m, spies) for key, m in methods(stock).items()})
    for sample in samples:
        for arguments in _arguments(twin, sample):
            calls, results = [], []
            try:
                runs.append(_Run(sample, arguments, twin.forward(**arguments), calls))
            except Exception as failure:  # the model's code may refuse a call in any way
                error = error or failure
                continue
            if not sample.axes:
                break
    twin.__class__ = stock
    for child in children.values():
        del child.forward
    if not runs:
        raise PatchError(f"{stock.__name__} cannot be compared, as it needs unusual inputs ({error!r})")
    return runs


def _attempt(twin: nn.Module, arguments: Arguments) -> Any:
    try:
        return twin.forward(**arguments)
    except Exception:  # such as code that needs more of its `self` than a `Proxy` offers
        return None


def _arguments(twin: Any, sample: Sample) -> Iterator[Arguments]:
    """Made-up arguments for `forward`, in each of the ways in which transformers calls such a module."""
    parameters = inspect.signature(twin.forward).parameters.values()
    required = {p.name: None for p in parameters if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD}
    whole = (_BATCH, _TOKENS)
    shapes: list[tuple[tuple[int, ...], tuple[int, ...]]] = [(whole, whole)]  # of the tokens, and of the tables' rows
    # Sparse attention takes running counts of tokens for a mask, and DeepSeek V4 a mask and tables for each purpose.
    additive, counts = torch.zeros(_BATCH, 1, _TOKENS, _TOKENS), torch.arange(_TOKENS + 1).repeat(_BATCH, 1)
    masks = [None, counts, additive, {"sliding_attention": additive, "compression": counts}]
    if sample.axes:  # Towers may have no batch axis, class tokens without angles, or rows and columns.
        flat, grid = (_TOKENS,), (_BATCH, 1, _TOKENS)
        shapes = [*product([whole, flat, (_BATCH, _TOKENS + 4)], [whole, flat]), *product([flat, grid], [(1, _TOKENS)])]
        shapes, masks = [*shapes, (grid, flat)], [None]

    def shared_states() -> tuple[Tensor, ...]:
        heads = twin.config.num_attention_heads // twin.num_key_value_groups
        return tuple(random(2, _BATCH, heads, _TOKENS, twin.head_dim, seed=2))

    for (tokens_shape, rows), mask in product(shapes, masks):
        x, angles = random(*tokens_shape, input_width(twin)), 3 * random(*rows, sample.pairs, seed=1)
        tables = arrange(sample.form, angles.cos(), angles.sin(), sample.blocks)
        ids = torch.zeros(*rows, sample.axes).long() if sample.axes else torch.arange(_TOKENS).expand(rows)
        values: Arguments = {
            **dict.fromkeys(("hidden_states", "q_resid", "q_residual", "context_hidden_states"), x),
            "position_embeddings": dict.fromkeys(("main", "compress"), tables) if isinstance(mask, dict) else tables,
            "freqs_ci": tables[..., None, :] if sample.form == "complex" else None,
            "position_ids": ids,
            "attention_mask": mask,
            "cu_seqlens": torch.tensor([0, _TOKENS]),
            "layer_idx": 0,
            "shared_kv_states": defaultdict(shared_states),
            "prev_topk_indices": torch.arange(_TOKENS, dtype=torch.int32).repeat(_BATCH, _TOKENS, 1),
        }
        values |= {"encoder_hidden_states": x} if "encoder_hidden_states" in required else {}
        yield required | {p.name: values[p.name] for p in parameters if p.name in values}


def _fit(runs: Sequence[_Run]) -> tuple[tuple[Kind, tuple[Rotation, str]], ...]:
    """For each kind of call, the first rotation and layout that give the results of all calls of that kind."""
    by_kind, found = defaultdict(list), []
    for run in runs:
        for call in run.calls:
            by_kind[call.kind, run.sample].append(call)
    for (kind, sample), calls in by_kind.items():
        layouts = {3: ["shd"], 4: ["bhsd", "bshd"]}.get(_inputs(calls[0].given)[0].ndim, [])
        options = product((False, True), ("half", "adjacent", "regrouped"), (1, -1), (False, True), layouts)
        for skips_prefix, pairing, sign, trailing, layout in options:
            rotation = Rotation(sample.form, pairing, sign, trailing, sample.blocks, skips_prefix)
            if all(call.is_reproduced(rotation, layout) for call in calls):
                found.append((kind, (rotation, layout)))
                break
    return tuple(dict(found).items())


def _find_norms(twin: Any, runs: Sequence[_Run], rotations: Mapping[Kind, tuple[Rotation, str]]) -> _Norms | None:
    layouts, found, shapes = {}, set(), set()
    for run in runs:
        tables, fits = run.arguments.get("position_embeddings"), [rotations.get(call.kind) for call in run.calls]
        for call, fit in zip(run.calls, fits, strict=True) if all(fits) and isinstance(tables, tuple) else ():
            for x, source in zip(_inputs(call.given), call.sources, strict=True):
                if source is None or fit is None or not agree(_tables(call.given), tables):
                    return None
                name, y = source
                is_by_head = y.ndim == 4 and y.shape[2] == x.shape[fit[1].index("s")]
                layouts[name] = "shd" if x.ndim == 3 else "bhsd" if is_by_head else "bshd"
                found.add((fit[0], x.shape[-1]))
                shapes.add((call.given["cos"].ndim, run.sample.pairs))
    if len(found) != 1 or not any(norms.fuses(getattr(twin, name)) for name in layouts):
        return None
    names = {name for function in wrapped_functions(type(twin).forward) for name in function.__code__.co_names}
    names -= {"layer_idx", "training"}  # every layer has its own index, and layers are to share a class

    def settings(owner: Any) -> frozenset[tuple[str, Any]]:
        read = {name: value for name, value in getattr(owner, "__dict__", {}).items() if name in names}
        return frozenset(item for item in read.items() if isinstance(item[1], bool | int | float | str | None))

    own, of_config = settings(twin), settings(vars(twin).get("config"))
    return _Norms(tuple(layouts.items()), *found.pop(), tuple(sorted(shapes)), own, of_config)
