"""The one call that `check` makes, in a private copy of the program's state, with a made-up backward pass."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from torchverdict.checking.comparison.observe import tensors_in_result
from torchverdict.checking.state.private_copy import PrivateCopy
from torchverdict.checking.state.snapshot import Snapshot
from torchverdict.compat import subclasses
from torchverdict.compat.capture import dynamo
from torchverdict.compat.redirect import Call


class SingleCall:
    """One call of a model on a private copy of its state, with a made-up backward pass."""

    def __init__(
        self, model: Call, args: Any, kwargs: Mapping[str, Any] | None, options: dict[str, Any] | None
    ) -> None:
        """Compile the model with these `options`. If they are None, the model is called as it is."""
        if not callable(model):
            raise TypeError(f"model must be a function or a module, not {type(model).__name__}")
        self._model = model
        self._args = arguments_of(args)
        self._kwargs = dict(kwargs or {})
        self._compiled = model if options is None else dynamo.compile_apart(model, options)
        self.error: Exception | None = None

    def run(
        self,
        backward: bool = True,
        from_sum: bool = False,
        unused: Sequence[int] = (),
        cotangents: Mapping[int, torch.Tensor] | None = None,
    ) -> None:
        """Make the call, and a backward pass unless `backward` is false. Raises CannotRepeat.

        Results at the `unused` positions get no cotangent, and those at positions in `cotangents` get the given one.
        The rest get random cotangents, or all ones with `from_sum`.
        """
        copy = PrivateCopy(Snapshot(self._model, self._args, self._kwargs))
        args = map(copy.stand_in, self._args)
        kwargs = {name: copy.stand_in(value) for name, value in self._kwargs.items()}
        try:
            with copy.entered(), dynamo.without_recompile_limit():
                result = self._compiled(*args, **kwargs)
                if backward:
                    used = [each for n, each in enumerate(result) if n not in unused] if unused else result
                    given = {id(result[n]): each for n, each in (cotangents or {}).items()}
                    _backward_from(used, copy, from_sum, given)
        except Exception as error:
            self.error = error  # the watcher has judged it, and the caller decides what else it means


def arguments_of(args: Any) -> tuple[Any, ...]:
    if not isinstance(args, tuple | list | torch.Tensor):
        raise TypeError(f"args must be a tuple of positional arguments, not {type(args).__name__}")
    return (args,) if isinstance(args, torch.Tensor) else tuple(args)


def _backward_from(result: Any, copy: PrivateCopy, from_sum: bool, given: dict[int, torch.Tensor]) -> None:
    outputs = [tensor for tensor in tensors_in_result(result, copy.snapshot) if tensor.grad_fn is not None]
    if not outputs or not copy.leaves:
        return
    cotangents = list(map(torch.ones_like, outputs)) if from_sum else made_up_cotangents(outputs)
    for n, output in enumerate(outputs):
        if id(output) in given and given[id(output)].shape == output.shape:
            cotangents[n] = given[id(output)].to(output.device, copy=True)
    torch.autograd.grad(outputs, list(copy.leaves.values()), cotangents, allow_unused=True)


def made_up_cotangents(results: list[torch.Tensor]) -> list[torch.Tensor]:
    """Return a random cotangent for each result. A constant gives nearly zero gradients through a norm or softmax."""
    generator = torch.Generator().manual_seed(0)

    def draw(like: torch.Tensor) -> torch.Tensor:
        if subclasses.is_wrapper(like):
            return subclasses.rebuilt(like, subclasses.parts_of(like), draw)
        if not (like.is_floating_point() or like.is_complex()):
            return like
        dtype = torch.promote_types(like.dtype, torch.float32)
        return torch.randn(like.shape, generator=generator, dtype=dtype, device="cpu").to(like.device, like.dtype)

    return [draw(each) for each in results]
