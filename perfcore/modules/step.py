"""One step of a model: a forward pass, or with that a backward pass and the optimizer."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.utils._pytree import tree_map_only

from perfcore.dtypes import DTYPES
from perfcore.errors import InputError
from perfcore.modules import changes
from perfcore.modules.setup import Setup
from perfcore.modules.tensors import as_arguments, tensors_in

Tensor = torch.Tensor


def usual_loss(output: Any) -> Tensor:
    """The output's `loss`, else the mean square of its first tensor."""
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    if isinstance(loss, Tensor):
        return loss
    if not (tensors := tensors_in(output)):
        raise InputError("the model returns no tensor to take a loss from")
    return tensors[0].float().square().mean()


class Model(NamedTuple):
    """What a user's function returns."""

    module: torch.nn.Module
    inputs: Any  # a tensor, a tuple, or a dict of keywords
    loss: Callable[[Any], Tensor] = usual_loss


def as_model(returned: Any) -> Model:
    is_sound = isinstance(returned, tuple | list) and len(returned) in (2, 3)
    if not (
        is_sound and isinstance(returned[0], torch.nn.Module) and all(map(callable, returned[2:]))
    ):
        kind = type(returned).__name__
        raise InputError(f"it must return a module and its inputs, and returns a {kind}")
    module, inputs, *loss = returned
    return Model(module, dict(inputs) if isinstance(inputs, Mapping) else inputs, *loss)


def _called(module: Callable[..., Any], inputs: Any) -> Any:
    return module(**inputs) if isinstance(inputs, dict) else module(*as_arguments(inputs))


def built(
    build: Callable[[], Any], on_device: Callable[[], AbstractContextManager[Any]]
) -> tuple[Model, bool]:
    """The model, and whether `build` made it now. If not, someone else holds it too.

    Code that loads weights may refuse a default device, and so gets a second try on the CPU.
    """
    made: set[int] = set()
    with register_module_parameter_registration_hook(lambda _, __, weight: made.add(id(weight))):
        try:
            with on_device():
                returned = build()
        except torch.OutOfMemoryError:
            raise
        except Exception:
            returned = build()
    model = as_model(returned)
    if any(map(torch.nn.parameter.is_lazy, tensors_in(model.module))):  # sized by its first input
        with on_device(), torch.no_grad():
            _called(model.module, model.inputs)
    return model, any(id(weight) in made for weight in model.module.parameters())


class Step:
    """It changes the model that it is given."""

    def __init__(self, model: Model, setup: Setup, device_type: str) -> None:
        self.module, self.inputs, self._loss = model
        self._setup, self._device_type = setup, device_type
        self._dtype = getattr(torch, DTYPES[setup.compute_dtype].torch_name)
        self._call: Callable[..., Any] = self.module.train(setup.train)
        self.optimizer: torch.optim.Optimizer | None = None
        self.on_phase: Callable[[str, Tensor | None], None] = lambda phase, loss: None
        stored = torch.float32 if setup.train else self._dtype
        self.module._apply(lambda t: t.to(stored) if t.is_floating_point() else t)
        self._change_inputs(lambda t: t.to(stored) if t.is_floating_point() else t)

    def _change_inputs(self, change: Callable[[Tensor], Tensor]) -> None:
        def as_leaf(tensor: Tensor) -> Tensor:
            changed = change(tensor)
            return (
                tensor
                if changed is tensor
                else changed.detach().requires_grad_(tensor.requires_grad)
            )

        self.inputs = tree_map_only(Tensor, as_leaf, self.inputs)

    def prepare(self, *, for_real: bool) -> None:
        """Make the setup's changes, and its optimizer. Only a real step is compiled."""
        setup = self._setup
        for name in setup.changes:
            if change := changes.TO_MODEL.get(name):
                change(self.module)
        if "channels_last" in setup.changes:
            self._change_inputs(changes.channels_last)
        if "compile" in setup.changes and for_real:
            self._call = torch.compile(self.module)
        weights = [each for each in self.module.parameters() if each.requires_grad]
        if not (setup.train and weights) or setup.optimizer == "none":
            return
        is_fused = setup.optimizer == "fused_adamw" or "fused_optimizer" in setup.changes
        is_fused &= not any(each.is_complex() for each in weights)  # it has no kernel for those
        options: dict[str, Any] = {"fused" if is_fused else "foreach": True}
        if setup.optimizer == "sgd":
            self.optimizer = torch.optim.SGD(weights, momentum=0.9, **options)
        else:
            capturable = for_real and "cuda_graphs" in setup.changes
            self.optimizer = torch.optim.AdamW(weights, capturable=capturable, **options)

    def autocast(self) -> torch.autocast:
        is_mixed = self._setup.train and self._dtype != torch.float32
        return torch.autocast(self._device_type, self._dtype if is_mixed else None, is_mixed)

    def forward(self) -> Any:
        return _called(self._call, self.inputs)

    def state(self) -> list[Tensor]:
        return tensors_in(list(self.optimizer.state.values())) if self.optimizer else []

    def __call__(self) -> Any:
        """The model's output, or in training the loss."""
        self.on_phase("forward", None)
        if not self._setup.train:
            with torch.no_grad():
                return self.forward()
        with torch.enable_grad(), self.autocast():
            loss = self._loss(self.forward())
        if not loss.requires_grad:
            raise InputError("the loss depends on no weight that has a gradient")
        self.on_phase("backward", loss)
        (loss.mean() if loss.ndim else loss).backward()
        self.on_phase("optimizer", None)
        (self.optimizer.step if self.optimizer else lambda: None)()
        (self.optimizer or self.module).zero_grad()
        return loss.detach()
