"""How every fused class of transformers reads its module, guards what it read, and falls back.

A ``Fusion`` stands in for one class's forward. It reads a module once, and again only when a
``Watch`` has seen a change. Whatever it cannot reproduce exactly runs transformers' own forward.
"""

import functools
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import nn

from halfstep.core.amp_modes import outside_modes
from halfstep.core.op import is_exporting
from halfstep.core.subclass import original_class
from halfstep.core.torch_private import (
    REPLACE_PARAMETERS,
    disable_dynamo,
    global_call_hooks,
    is_replica,
    is_transforming,
)
from halfstep.models.huggingface import trial
from halfstep.models.huggingface.arguments import named_arguments
from halfstep.models.huggingface.guards import walk
from halfstep.models.huggingface.known_code import (
    IN_RELEASE,
    code_run_by,
    is_new,
    release,
    why_unknown,
)
from halfstep.models.huggingface.trial_calls import encoder_calls, image_calls
from halfstep.models.layers.refusal import CannotFuse
from halfstep.models.layers.watch import Watch

Read = TypeVar("Read")

_FUSION, _BASE, _MEMO = "_halfstep_fusion", "_halfstep_base", "_halfstep_memo"


class Call(NamedTuple):
    """A call of a fused module."""

    forward: Callable[..., Any]  # transformers' own
    args: Sequence[Any]
    kwargs: dict[str, Any]
    arguments: dict[str, Any]  # all of them by name, without those that are None


class Reading(NamedTuple):
    """What was read from a module, and what shows whether it still holds."""

    read: Any
    watch: Watch
    outside: list[Any]
    new_code: list[str]  # the names of what had to pass a trial


class Memo:
    """What a fused module remembers between calls. It is not copied or saved with that module."""

    def __init__(self, module: nn.Module) -> None:
        self.owner = weakref.ref(module)  # DataParallel's replicas share a module's attributes
        self.reading: Reading | None = None  # replaced whole, since threads may share the module
        self.earlier: Reading | None = None  # DPO turns adapters off and on again in every step
        # Of the last call, for the report.
        self.padding_share: float | None = None
        self.refusal: str | None = None

    def __deepcopy__(self, memo: object) -> None:
        return None


class Fusion(Generic[Read]):
    """The fused forward of one class of transformers."""

    gain = ""  # what the report calls it, whatever the module's state

    def read(self, module: Any) -> Read:
        """Decide all that does not depend on a call. Raises CannotFuse if none could be fused.

        The result must not refer to ``module``, which holds it.
        """
        raise NotImplementedError

    def prepare(self, module: Any, call: Call) -> Callable[[], Any]:
        """The function that computes a call's result. Raises CannotFuse, having changed nothing."""
        raise NotImplementedError

    def fallback(self, module: Any, call: Call) -> Any:
        """The result of a call that ``prepare`` refused."""
        return call.forward(module, *call.args, **call.kwargs)

    def while_traced(self, module: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
        """The keyword arguments for transformers' forward, under a tracer or a transform."""
        return kwargs

    def describe(self, module: Any) -> str:
        """What the report adds to ``gain``. Raises CannotFuse as a call would."""
        self.recall(module)
        return ""

    def watched(self, module: Any) -> list[Any]:
        """The modules that ``read`` looks at, beside ``module`` itself."""
        return walk(*module.children())

    def outside(self, module: Any) -> list[Any]:
        """The functions that ``read`` looks at, and that no module holds."""
        return []

    def trial_inputs(self, module: Any) -> Iterator[dict[str, Any]]:
        """The calls on which new code must give the fused code's results."""
        takes_images = getattr(module, "main_input_name", None) == "pixel_values"
        return image_calls(module) if takes_images else encoder_calls(module)

    def recall(self, module: Any) -> Read:
        """What ``read`` returns for the module as it stands now."""
        return self.reading_of(module).read  # type: ignore[no-any-return]

    def reading_of(self, module: Any) -> Reading:
        memo, outside = memo_of(module), [*global_call_hooks(), *self.outside(module)]
        with outside_modes():
            last, earlier = memo.reading, memo.earlier
            for known, other in ((last, earlier), (earlier, last)):
                if known and known.outside == outside and known.watch.is_unchanged(module):
                    memo.reading, memo.earlier = known, other
                    return known
            memo.reading = memo.earlier = None  # a refusal must not leave replaced weights alive
            memo.reading = reading = self._read_anew(module, outside)
            if last and last.watch.has_same_objects(reading.watch):
                memo.earlier = last
        return reading

    def _read_anew(self, module: Any, outside: list[Any]) -> Reading:
        if reason := why_unknown(base := getattr(module, _BASE)):  # patched since `fuse`
            raise CannotFuse(reason)
        modules = self.watched(module)
        kinds = [*dict.fromkeys((base, *map(original_class, (module, *modules))))]
        functions = [each for each in self.outside(module) if hasattr(each, "__qualname__")]
        new_code = [each.__name__ for each in (*kinds, *functions) if is_new(each)]
        unknown = new_code and f"halfstep does not know {new_code[0]} {IN_RELEASE} {release()}"
        try:
            read = self.read(module)
        except AttributeError as error:
            raise CannotFuse(unknown or f"its {error.name} has been removed or replaced") from None
        methods = [each for kind in kinds for each in code_run_by(kind)]  # type: ignore[arg-type]
        if unknown and (reason := trial.why_different(module, self.trial_inputs, methods)):
            raise CannotFuse(f"{unknown}, where {reason}")
        configs = [vars(module)["config"]] if "config" in vars(module) else []
        return Reading(read, Watch(module, _MEMO, [*modules, *configs], methods), outside, new_code)

    def members(self, base: type[nn.Module]) -> dict[str, Any]:
        """What the fused subclass of ``base`` adds to it."""
        known = base.forward  # another library may patch the class later
        by_name = named_arguments(known)

        @functools.wraps(known)  # trainers read the signature
        def forward(module: Any, *args: Any, **kwargs: Any) -> Any:
            if is_eager() and base.forward is known:
                return eager_forward(module, args, kwargs)
            return base.forward(module, *args, **self.while_traced(module, kwargs))

        # torch.compile may run a function eagerly, and still compile each one that it calls.
        @disable_dynamo
        def eager_forward(module: Any, args: Any, kwargs: Any) -> Any:
            if (arguments := by_name(args, kwargs)) is None:  # let Python name the mistake
                return known(module, *args, **kwargs)
            call = Call(known, args, kwargs, arguments)
            try:
                compute = self.prepare(module, call)
            except CannotFuse:
                if trial.is_running():  # which must not compare transformers with itself
                    raise
                compute = functools.partial(self.fallback, module, call)
            return compute()

        return {"forward": forward, **self.bookkeeping(base)}

    def bookkeeping(self, base: type[nn.Module]) -> dict[str, Any]:
        """The members that find this fusion again, and that look after the memo."""

        def getstate(module: nn.Module) -> dict[str, Any]:
            return {name: each for name, each in base.__getstate__(module).items() if name != _MEMO}

        def forgetting(name: str) -> Callable[..., Any]:
            """The memo must not keep alive the parameters that this method may replace."""

            def method(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
                vars(module).pop(_MEMO, None)
                return getattr(base, name)(module, *args, **kwargs)

            return method

        members = {name: forgetting(name) for name in REPLACE_PARAMETERS}
        return {_FUSION: self, _BASE: base, "__getstate__": getstate, **members}


def fusion_of(module: nn.Module) -> Fusion[Any] | None:
    return getattr(type(module), _FUSION, None)


def memo_of(module: nn.Module) -> Memo:
    memo: Memo | None = vars(module).get(_MEMO)
    if memo is None or memo.owner() is not module:
        memo = vars(module)[_MEMO] = Memo(module)
    return memo


def is_eager() -> bool:
    """Whether no tracer or transform is active. Packed shapes depend on the mask's values."""
    return not (torch.compiler.is_compiling() or is_exporting() or is_transforming())


def can_defer(module: nn.Module) -> bool:
    """Whether to leave logits for later. DataParallel reads each replica's at once, to gather.

    Gradients may be off: a forward that is repeated with them must pack, and so drop, the same.
    """
    return module.training and not is_replica(module)


def defined_beside(module: nn.Module, name: str) -> Any:
    """A name from the file of transformers that defines a fused module's class, or None."""
    return getattr(sys.modules[getattr(module, _BASE).__module__], name, None)
