"""Finding and suspending module hooks, for which PyTorch has no public interface."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn
from torch.nn.modules import module as torch_module

HOOK_TYPES = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def is_fsdp_hook(hook: Any) -> bool:
    function = getattr(hook, "func", hook)
    return str(getattr(function, "__module__", "")).startswith("torch.distributed")


def get_hook_registries(modules: Iterable[nn.Module]) -> list[dict[int, Any]]:
    """The live dictionaries of hooks by handle id, including those of the global hooks."""
    global_registries = [vars(torch_module)[f"_global{name}"] for name in HOOK_TYPES]
    return global_registries + [vars(module)[name] for module in modules for name in HOOK_TYPES]


def get_hook_ids(modules: Iterable[nn.Module]) -> list[int]:
    """The handle ids of the user's hooks that apply to `modules`."""
    registries = filter(None, get_hook_registries(modules))
    return [key for hooks in registries for key, hook in hooks.items() if not is_fsdp_hook(hook)]


@contextmanager
def suspend_hooks(
    model: nn.Module, predicate: Callable[[Any], bool] = lambda _: True
) -> Iterator[None]:
    """Unregister the hooks that satisfy `predicate`, and restore them on exit."""
    saved = [(hooks, dict(hooks)) for hooks in get_hook_registries(model.modules()) if hooks]
    try:
        for hooks, original in saved:
            for key in [key for key, hook in original.items() if predicate(hook)]:
                del hooks[key]
        yield
    finally:
        for hooks, original in saved:
            hooks.clear()
            hooks.update(original)
