"""The members of Opacus's classes that nothing here would call or read, with what to use in their place.

To override or assign one is refused, since it would have no effect. Reading one that we lack names ours.
"""

from abc import ABCMeta
from collections.abc import Collection
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn, Self

from dpgrad.errors import PrivacyError

_OF_A_MODEL = {
    "disable_hooks enable_hooks hooks_enabled": (
        "To run the model without per-record gradients, use torch.no_grad(). For gradients that only pass "
        "through it, call requires_grad_(False) on it meanwhile."
    ),
    "add_hooks remove_hooks cleanup _close del_grad_sample autograd_grad_sample_hooks": (
        "Unwrap the model with to_standard_module(), or a handle's cleanup(), and wrap it again later."
    ),
    "set_grad_sample_to_none": "Use zero_grad().",
    "forbid_grad_accumulation allow_grad_accumulation grad_accumulation_allowed grad_accumulation_hook": (
        "A step always takes one batch. Raise batch_size, and set max_physical_batch_size."
    ),
    "capture_activations_hook capture_backprops_hook rearrange_grad_samples iterate_submodules "
    "_get_module_type GRAD_SAMPLERS NORM_SAMPLERS force_functorch": (
        "Give your layer a rule with register_grad_sampler or register_norm_sampler."
    ),
    "validate is_supported log_module_gradient_sample_mode": "Use ModuleValidator, or dpgrad.check.",
    "get_norm_sample get_clipping_coef _per_sample_gradient_norms trainable_parameters max_grad_norm": (
        "Read per_sample_gradient_norms, and set optimizer.max_grad_norm or make_private(clipping=)."
    ),
    "batch_first loss_reduction use_ghost_clipping": (
        "Pass batch_first, loss_reduction and grad_sample_mode when you wrap the model."
    ),
}
# By the name of our class.
_UNUSED = {
    "DPOptimizer": {
        "clip_and_accumulate accumulate grad_samples _get_flat_grad_sample": (
            'Choose clipping="flat", "per_layer", "automatic" or "adaptive". With grad_sample_mode="hooks", '
            "you may read and edit p.grad_sample between backward() and step()."
        ),
        "add_noise scale_grad reduce_gradients step_hook": (
            "Set noise_multiplier and expected_batch_size, or change the noised p.grad in a function that "
            "you give to attach_step_hook."
        ),
        "signal_skip_step _check_skip_next_step _step_skip_queue _is_last_step_skipped "
        "accumulated_iterations": (
            "A step always takes one logical batch. Cut it with max_physical_batch_size, and see by "
            "optimizer.steps when it has ended."
        ),
        "params": "Freeze the parameters that are not to be clipped and noised.",
        "generator secure_mode": "Pass noise_generator to make_private, or secure_mode to PrivacyEngine.",
    },
    "PrivacyEngine": {
        "_prepare_optimizer": (
            "Pass clipping= to make_private, use attach_step_hook, or build your subclass of DPOptimizer "
            "around the optimizer that it returns."
        ),
        "_prepare_model": "Change the model before make_private, or use register_grad_sampler.",
        "_prepare_data_loader": (
            "Give make_private a DataLoader with your data set and collate_fn, or a DPDataLoader for a rate "
            "of your own."
        ),
        "_prepare_criterion": "Pass criterion= to make_private, or use a plain loss.",
        "secure_rng": "Pass secure_mode=True, or noise_generator to make_private.",
    },
    "GradSampleModule": _OF_A_MODEL,
    "Hooks": _OF_A_MODEL,
    "ModuleValidator": {
        "VALIDATORS FIXERS _replace_sub_module": (
            "Override validate or fix, or replace the layer yourself before make_private."
        ),
    },
    "Microbatches": {
        "sample_rate num_samples steps generator": (
            "Read loader.sample_rate and len(loader). For another rate, call make_private again with another "
            "batch_size."
        ),
    },
    "_Schedule": {"get_noise_multiplier get_max_grad_norm": "Use LambdaNoise or LambdaGradClip."},
}
# A subclass may have its own, but Opacus's engine also finds those that are assigned to the class itself.
_OF_THE_LOADER = dict.fromkeys(
    ["from_data_loader", "__iter__"], "make_private builds a loader of its own. Change the data set instead."
)


def _refuse(kind: type, name: str, remedy: str) -> NoReturn:
    raise PrivacyError(f"dpgrad would never use your `{name}` of {kind.__name__}, as Opacus does. {remedy}")


def _lacking(kind: Any, name: str) -> AttributeError:
    return AttributeError(f"{kind.__name__} has no `{name}`, as Opacus's has. {kind._unused[name]}")


def _users_names(kind: type) -> list[str]:
    """What the user's own classes among its bases define."""
    bases = (
        base for base in kind.__mro__[:-1] if base.__module__.partition(".")[0] not in ("dpgrad", "torch")
    )
    return [name for base in bases for name in vars(base)]


def _refuse_overrides(kind: Any) -> None:
    for name in _users_names(kind):
        if name in kind._unused:
            _refuse(kind, name, kind._unused[name])


class _GuardedClass(ABCMeta):
    if not TYPE_CHECKING:  # Or any name would pass for a member.

        def __getattr__(cls, name: str) -> Any:
            if name in cls._unused:
                raise _lacking(cls, name)
            return type.__getattribute__(cls, name)

        def __setattr__(cls, name: str, value: Any) -> None:
            unused = _OF_THE_LOADER if cls.__name__ == "DPDataLoader" else cls._unused
            if name in unused:
                _refuse(cls, name, unused[name])
            super().__setattr__(name, value)


class Guarded(metaclass=_GuardedClass):
    # The last base of each class in the table. It has no docstring, which those would inherit.

    _unused: ClassVar[dict[str, str]] = {}

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if cls.__module__.startswith("dpgrad.") and (rows := _UNUSED.get(cls.__name__)):
            cls._unused = {name: remedy for names, remedy in rows.items() for name in names.split()}
        elif "VALIDATORS" in cls._unused:  # A validator is used without an instance.
            _refuse_overrides(cls)

    def __new__(cls, *_: Any, **__: Any) -> Self:
        _refuse_overrides(cls)
        return super().__new__(cls)

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            if name in self._unused:
                raise _lacking(type(self), name)
            return object.__getattribute__(self, name)

        def __setattr__(self, name: str, value: Any) -> None:
            if name in self._unused:
                _refuse(type(self), name, self._unused[name])
            if name == "__class__" and issubclass(value, Guarded):
                _refuse_overrides(value)
            super().__setattr__(name, value)


def forwarded(wrapper: Guarded, inner: object, name: str) -> Any:
    """For a wrapper that has the attributes of what it wraps."""
    if name in wrapper._unused and not hasattr(inner, name):
        raise _lacking(type(wrapper), name)
    return getattr(inner, name)


def refuse_if_changed(given: object, names: Collection[str], remedy: str) -> None:
    """For an object that `make_private` takes, and of which it would not call these methods."""
    for name in _users_names(type(given)):
        if name in names:
            raise PrivacyError(
                f"make_private would not use `{name}` of your {type(given).__name__}. {remedy}"
            )
