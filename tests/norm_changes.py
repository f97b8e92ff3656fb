"""What programs do to a norm module. Each change alters the results or the gradients, so a bypassed one shows.

A change takes the attention module, the norm's name and an `ExitStack`, on which it leaves anything global to undo.
"""

import copy
from unittest import mock

import torch
from accelerate import cpu_offload
from torch import nn
from torch.nn.modules import module as torch_module
from torch.nn.utils import parametrize, prune


def _tilt(x):
    return x * torch.linspace(0.5, 1.5, x.shape[-1])


def _on_norm(change):
    return lambda attention, name, stack: change(getattr(attention, name))


def _replaced(make):
    return lambda attention, name, stack: setattr(attention, name, make(getattr(attention, name)))


def _global(register, hook):
    def change(attention, name, stack):
        norm = getattr(attention, name)
        stack.enter_context(register(lambda module, *args: hook(*args) if module is norm else None))

    return change


class _Tilt(nn.Module):
    def forward(self, x):
        return _tilt(x)


def _subclassed(norm):
    class Subclass(type(norm)):
        def forward(self, x):
            return _tilt(super().forward(x))

    norm.__class__ = Subclass


def _forward_on_instance(norm):
    own = norm.forward
    norm.forward = lambda x: _tilt(own(x))


def _forward_on_class(attention, name, stack):
    cls = type(getattr(attention, name))
    own = cls.forward
    stack.enter_context(mock.patch.object(cls, "forward", lambda self, x: _tilt(own(self, x))))


def _other_eps(norm):
    setattr(norm, "eps" if hasattr(norm, "eps") else "variance_epsilon", 0.5)


def _other_weight(norm):
    norm = copy.deepcopy(norm)
    norm.weight = nn.Parameter(_tilt(norm.weight.detach()))
    return norm


def _offloaded(norm):
    norm.weight.data = _tilt(norm.weight.data)
    cpu_offload(norm, torch.device("cpu"))
    assert norm.weight.is_meta


def _compiled_with_a_tilt(norm):
    norm.compile(backend=lambda graph, _: lambda *args: [_tilt(y) for y in graph(*args)])


CHANGES = {
    "forward hook": _on_norm(lambda norm: norm.register_forward_hook(lambda _, x, y: _tilt(y))),
    "forward pre-hook": _on_norm(lambda norm: norm.register_forward_pre_hook(lambda _, x: _tilt(x[0]))),
    "backward hook": _on_norm(lambda norm: norm.register_full_backward_hook(lambda _, x, y: (_tilt(x[0]),))),
    "backward pre-hook": _on_norm(lambda norm: norm.register_full_backward_pre_hook(lambda _, y: (_tilt(y[0]),))),
    "global forward hook": _global(torch_module.register_module_forward_hook, lambda x, y: _tilt(y)),
    "global forward pre-hook": _global(torch_module.register_module_forward_pre_hook, lambda x: _tilt(x[0])),
    "global backward hook": _global(torch_module.register_module_full_backward_hook, lambda x, y: (_tilt(x[0]),)),
    "global backward pre-hook": _global(torch_module.register_module_full_backward_pre_hook, lambda y: (_tilt(y[0]),)),
    "hook on the weight": _on_norm(lambda norm: norm.weight.register_hook(lambda grad: 50 * grad)),
    "wrapped": _replaced(lambda norm: nn.Sequential(norm, _Tilt())),
    "replaced by a LayerNorm": _replaced(lambda norm: nn.LayerNorm(len(norm.weight), bias=False)),
    "replaced by the identity": _replaced(lambda norm: nn.Identity()),
    "replaced by another of its class": _replaced(_other_weight),
    "subclassed": _on_norm(_subclassed),
    "forward set on the instance": _on_norm(_forward_on_instance),
    "forward set on the class": _forward_on_class,
    "eps edited": _on_norm(_other_eps),
    "parametrised": _on_norm(lambda norm: parametrize.register_parametrization(norm, "weight", _Tilt())),
    "pruned": _on_norm(lambda norm: prune.l1_unstructured(norm, "weight", 0.5)),
    "offloaded": _on_norm(_offloaded),
    "compiled alone": _on_norm(_compiled_with_a_tilt),
}


def output_and_gradients(model, run):
    """`run(model)`, and the gradient of each weight for a fixed random gradient of that output."""
    model.zero_grad()
    output = run(model)
    output.backward(torch.randn(output.shape, generator=torch.Generator().manual_seed(0)))
    gradients = {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}
    return {"output": output.detach(), **gradients}


def largest_difference(ours, theirs):
    """Between two results of `output_and_gradients`, each tensor relative to its own size or the typical one."""
    assert ours.keys() == theirs.keys()
    # Some gradients are zero but for rounding, such as that of a bias which softmax cancels.
    floor = torch.stack([tensor.norm() for tensor in theirs.values()]).median() / 10
    return max(
        ((ours[name] - tensor).norm() / tensor.norm().clamp(min=floor)).item() for name, tensor in theirs.items()
    )
