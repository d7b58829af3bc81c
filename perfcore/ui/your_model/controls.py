"""The settings of a model's step, beside the sliders of its function's arguments."""

from dataclasses import dataclass, replace

import streamlit as st

from perfcore.errors import InputError, quoted
from perfcore.experiments.spec import Param
from perfcore.findings import listed
from perfcore.modules.results import Advice
from perfcore.modules.setup import CHANGES, DTYPES, OPTIMIZERS, Setup, batch_name
from perfcore.plugins.outline import REQUIRED, LiteralParam
from perfcore.ui.frame import widgets
from perfcore.ui.frame.experiment_controls import ExperimentControls, prose

# The other changes have a control of their own: the data type, the optimizer and the batch.
_SWITCHED = ("channels_last", "compile", "cuda_graphs", "fused_attention", "padding")
_TRAINING_ONLY = ("checkpointing", "fused_optimizer")


@dataclass(frozen=True)
class _Changes(Param):
    """Names with commas between them, as `--with` takes them."""

    def parse(self, value: object) -> str:
        text = super().parse(value)
        return text and ",".join(Setup(train=True, changes=(text,)).changes)


@dataclass(frozen=True)
class _Number(LiteralParam):
    """An argument that is no slider, such as a fraction, or one without a default."""

    def parse(self, value: object) -> object:
        if isinstance(number := super().parse(value), str):
            raise InputError(f"{self.name} must be a number, got {quoted(value)}")
        return number


_MODE = Param(
    "mode",
    "Step",
    "inference",
    "Inference is a forward pass without gradients. Training adds backward and the optimizer.",
    choices=("inference", "training"),
)
_DTYPE = Param(
    "dtype",
    "Data type",
    "bf16",
    "Of the weights in inference. In training, of autocast over fp32 weights.",
    choices=DTYPES,
)
_OPTIMIZER = Param("optimizer", "Optimizer", OPTIMIZERS[0], "", choices=OPTIMIZERS)
_OPTIMIZER_LABELS = {"fused_adamw": "Fused AdamW", "adamw": "AdamW", "sgd": "SGD", "none": "None"}
_WITH = _Changes("with", "Changes", "", "", high=200)


class ModelControls(ExperimentControls):
    def own(self, param: Param) -> Param:
        """A setting of the page, which gives way to an argument of the same name."""
        is_taken = any(each.name == param.name for each in self._experiment.params)
        return replace(param, name=f"step.{param.name}") if is_taken else param

    def _arguments(self) -> None:
        """Text keeps its default, since it may name a file or a model to download."""
        self.declared()
        for param in self._experiment.params:
            is_text = isinstance(param.default, str) and param.default != REQUIRED
            if isinstance(param, LiteralParam) and not is_text:
                meaning = prose(self._experiment, param.help)
                self.numbers(_Number(**vars(replace(param, help=meaning))))

    def setup(self) -> Setup:
        """Draws every control."""
        train = self.choice(self.own(_MODE), {"inference": "Inference", "training": "Training"})
        is_training = train == "training"
        self._arguments()
        usual = "fp16" if self.device.lacks("bf16") else "bf16"
        dtype = self.choice(replace(self.own(_DTYPE), default=usual))
        optimizer = _OPTIMIZER.default
        if is_training:
            optimizer = self.choice(self.own(_OPTIMIZER), _OPTIMIZER_LABELS, menu=True)
        changes = self._changes((*_SWITCHED, "checkpointing") if is_training else _SWITCHED)
        if idle := [name for name in changes if name in _TRAINING_ONLY and not is_training]:
            st.sidebar.caption(f"Inference has no use for {listed(idle, 'or')}.")
            changes = tuple(name for name in changes if name not in idle)
        return Setup(is_training, dtype, optimizer, changes)

    def _changes(self, usual: tuple[str, ...]) -> tuple[str, ...]:
        """Whatever a link asks for is shown, so that it can be switched off."""
        chosen = [name for name in self._value(_WITH).split(",") if name]
        options = list(dict.fromkeys([*usual, *chosen]))

        def put(names: list[str]) -> None:
            self.put(_WITH.name, ",".join(name for name in CHANGES if name in names))

        st.sidebar.pills(
            _WITH.label,
            options,
            default=chosen,
            selection_mode="multi",
            size="small",
            help="\n".join(f"- **{name}**: {CHANGES[name]}" for name in options),
            **widgets.bound(f"{self._page}.with", chosen, put, options),
        )
        return tuple(chosen)

    def apply(self, advice: Advice) -> None:
        """Set the controls to the step after a change. It is for a button's callback."""
        params, switched = advice.before.params, set(advice.before.setup.changes)
        for change in advice.changes:
            if change == "larger_batch" and (name := batch_name(params)):
                self.put(name, 2 * params[name])
            elif change == "bf16":
                self.put(self.own(_DTYPE).name, "bf16")
            elif change == "fused_optimizer" and advice.before.setup.optimizer == "adamw":
                self.put(self.own(_OPTIMIZER).name, "fused_adamw")
            else:
                switched.add(change)
        self.put(_WITH.name, ",".join(name for name in CHANGES if name in switched))
