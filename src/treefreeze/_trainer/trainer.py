"""`Trainer`: a whole fine-tuning or fitting job."""

import dataclasses
import functools
import numbers
import os
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import jax
import numpy as np
from jaxtyping import Array, Float

from treefreeze._calls.tracing import ShortTraceback
from treefreeze._calls.wrapper import expose_self
from treefreeze._combined.combined import call_combined
from treefreeze._errors import listed, quoted, warn
from treefreeze._filters.jit import filter_jit
from treefreeze._optim.cohorts import with_cohorts
from treefreeze._optim.compat import Optimizer, with_extra_args
from treefreeze._precompute.precompute import Precomputed, precomputed_in
from treefreeze._regions.arrays import mesh_of_traced
from treefreeze._regions.picks import Pick
from treefreeze._rules.rule import Via, as_rules
from treefreeze._specs.coerce import SpecLike, as_spec
from treefreeze._specs.selection import Selection
from treefreeze._split.planning import plan
from treefreeze._split.split import Rest, altered_rest, layout_of
from treefreeze._split.values import initial_arrays, with_codes
from treefreeze._trainer import checkpoint
from treefreeze._trainer.fit import SpareBatch, fit
from treefreeze._trainer.objective import Objective
from treefreeze._trainer.ready import OPT_STATE, PARAMS, STATE
from treefreeze._trainer.run import Run
from treefreeze._trainer.state import (
    TrainState,
    after_new_values,
    outline_to_train,
    reselected,
    with_model,
    with_opt_state,
    with_optimizer,
    with_params,
    with_snapshots,
)
from treefreeze._trainer.step import Options
from treefreeze._tree.containers import is_linen_collection
from treefreeze._tree.flatten import flatten, may_change_in_place
from treefreeze._tree.outline import Outline
from treefreeze._types import PyTree

_Model = TypeVar("_Model")
_T = TypeVar("_T")
_REPLACEABLE = ("model", "params", "optimizer", "opt_state", "state")


class Trainer(Generic[_Model]):
    """Trains the selected part of a model, in one compiled step that reuses its buffers.

    It never invalidates or changes an array that you passed in or were handed. A step that would
    make a finite trained value, moment or `state` value non-finite changes none of them, and gives
    a `RuntimeWarning`. Ctrl-C and other signals wait for the current step.

    What an NNX model changes in its own state is carried from step to step. Complex gradients are
    conjugated, so that they descend. The optimiser gets what it needs of the loss, so `optax.lbfgs`
    and `optax.contrib.sam` work.

    Args:
        loss: `loss(model, *args, **kwargs)` gives a scalar, or `(value, aux)` with `has_aux`.
            With `state` it is `loss(model, state, *args, **kwargs)`, and gives
            `(value, new_state)` or `(value, (new_state, aux))`.
        model: Any pytree, such as a dict, an Equinox module or an NNX module.
        optimizer: An Optax optimiser, or `groups` of them. It sees only `params`.
        trainable: A spec for what to train, among the parameters: a path pattern, a list of them,
            a predicate on leaves, a boolean mask, or a `Spec` such as `path("w") & index[-8:]`.
        frozen: A spec for what to leave out of that.
        has_aux: Whether the loss has an auxiliary result.
        state: A pytree that the loss updates by itself, such as batch statistics or a random key.
        donate: Reuse buffers. An error while a step runs then loses the run, and you `restore`.
            With `False` the trainer survives such errors, and each step waits for the device.
        trace: A spec for Python numbers among a step's arguments to trace, as in `filter_jit`.
        via: How parts train: a `Rule`, such as `low_rank` or `tied` gives, or a list of them.
        masters: Hold trained leaves that are narrower than float32 in float32, as in `split`.
        check_finite: With `False`, no step is refused, and none pays for the check. That shows
            where the update is most of a step, as for a large model and a small batch.

    Examples:
        >>> def loss(model, x, y):
        ...     return jnp.mean((model["slope"] * x + model["offset"] - y) ** 2)
        >>> model = {"offset": 1.0, "slope": 0.0}
        >>> trainer = tfz.Trainer(loss, model, optax.sgd(0.2), frozen="offset")
        >>> x = jnp.arange(3.0)
        >>> losses = trainer.fit([(x, 2 * x + 1)] * 50, progress=False)
        >>> round(float(trainer.model["slope"]), 3), trainer.model["offset"]
        (2.0, 1.0)
    """

    __module__ = "treefreeze"

    def __init__(
        self,
        loss: Callable[..., Any],
        model: _Model,
        optimizer: Optimizer,
        *,
        trainable: SpecLike = True,
        frozen: SpecLike = False,
        has_aux: bool = False,
        state: PyTree = None,
        donate: bool = True,
        trace: SpecLike = False,
        via: Via = (),
        masters: bool = True,
        check_finite: bool = True,
    ) -> None:
        if not callable(loss):
            raise TypeError("The loss comes first: Trainer(loss, model, optimizer).")
        optimizer, outline = with_extra_args(optimizer), outline_to_train(model)
        layout = plan(outline, trainable, frozen, as_rules(via), masters=masters)
        if trainable is True:
            _warn_of_collections(outline, layout.picks())
        layout = with_codes(layout, outline.leaves)
        arrays = initial_arrays(layout, outline.leaves)
        first = TrainState(optimizer, with_snapshots(layout), arrays, state, None)
        objective = Objective(expose_self(loss), has_aux, has_state=state is not None)
        trace = None if trace is False else as_spec(trace)
        self._run = Run(Options(objective, donate, check_finite, trace), first.restarted())
        self._originals = _numpy_originals(layout.kept, first.layout.kept)
        self._evaluate = _evaluator()
        self._spare = SpareBatch()

    @property
    def model(self) -> _Model:
        """A plain model, as trained so far. Its wholly frozen leaves are the objects you passed.

        Adapters are merged, quantised leaves are expanded, and a partly trained array is built
        whole. So at every step of a large model, use `params` or `evaluate` instead.
        """
        with self._run.locked():
            now = self._run.finished()
            leaves, layout = now.model_leaves(), now.layout
        for position, (original, copy) in self._originals.items():
            if leaves[position] is copy and original.tobytes() == copy.tobytes():
                leaves[position] = original
        return layout.unflatten(leaves)

    @property
    def params(self) -> PyTree:
        """The trained values, as `split` gives them. To read them copies nothing else."""
        with self._run.locked():
            now = self._run.ready()
            return now.layout.as_params(now.read(PARAMS))

    @property
    def rest(self) -> Rest:
        """The rest of the model: `combine(trainer.params, trainer.rest)` is `trainer.model`."""
        last = self._run.last
        return altered_rest(last.layout, last.remainder.altered_outside_params)

    @property
    def state(self) -> PyTree:
        """The latest state from the loss, or `None` if it has none."""
        with self._run.locked():
            now = self._run.ready()
            return now.setup.step.state(now.read(STATE))

    @property
    def opt_state(self) -> PyTree:
        """The optimiser's state, which is over `params`. With them, it is enough to resume from.

        After `reselect`, some elements may have taken fewer steps than its counters say. It then
        has one more leaf, which records that. It is indexed as Optax's own state is, which is its
        `.optax_state`.
        """
        with self._run.locked():
            now = self._run.ready()
            opt_state = now.setup.step.opt_state(now.read(OPT_STATE))
        return with_cohorts(opt_state, now.setup.step.encoded_cohorts)

    @property
    def selection(self) -> Selection:
        """What is being trained."""
        return self._run.last.layout.selection()

    @property
    def steps(self) -> int:
        """The number of steps taken, whether or not they were applied."""
        return self._run.last.steps

    @property
    def skipped(self) -> int:
        """How many steps were not applied, because they were not finite."""
        return self._run.finished().skipped

    @property
    def fallbacks(self) -> dict[str, str]:
        """The partly trained leaves that a step builds whole, each with the line that is why.

        It is filled in by `step` and `lower`.
        """
        return dict(self._run.last.setup.step.fallbacks)

    def step(self, /, *args: Any, **kwargs: Any) -> Any:
        """Take one step, without waiting for the device. The arguments go to the loss.

        If the step is refused, the warning comes with a later one, or at the latest when `model`
        or `skipped` is read.

        Returns:
            The loss before the update, or `(value, aux)` with `has_aux`.
        """
        with ShortTraceback():
            return self._run.step((args, kwargs)).result

    def precompute(self, /, *args: Any, **kwargs: Any) -> Precomputed:
        """Run all of the loss on this batch that depends on nothing that trains; see `precompute`.

        `state`, an NNX model's counters and side effects stay in the step.

        Returns:
            A `Precomputed`, which `step`, `fit`, `lower` and `evaluate` of the loss take in place
            of the batch. Once the selection or a frozen value has changed, they refuse it.
        """
        with ShortTraceback():
            return self._run.precompute((args, kwargs))

    def lower(self, /, *args: Any, **kwargs: Any) -> jax.stages.Lowered:
        """Lower the step for these arguments, without taking it.

        Returns:
            JAX's lowered program. Read its FLOPs and memory from `.compile()`.
        """
        with ShortTraceback():
            return self._run.lower((args, kwargs))

    def fit(
        self,
        batches: Any = None,
        steps: int | None = None,
        progress: bool = True,
        callback: Callable[[Any, Any], Any] | None = None,
        every: int = 1,
    ) -> Float[Array, " steps"]:
        """Take a step for each batch. It stops, with a `RuntimeWarning`, at one that is refused.

        Args:
            batches: An iterable. A tuple in it is spread over the loss's arguments. Leave it out
                if the loss needs no data, and the steps run inside a compiled loop. The next batch
                is drawn while a step runs; if `fit` then stops, the next `fit` on that iterator
                starts with it.
            steps: Stop after this many, if the batches have not run out before.
            progress: Show a bar with the loss; in a log file, a line every ten seconds.
            callback: Called as `callback(trainer, result)`, with what the last step returned. It
                may read, save or change the trainer. To stop, it returns a true boolean.
            every: How many steps of this call pass between callbacks.

        Returns:
            The loss before each step. From a refused step on they are NaN, to the full length if
            that is known.
        """
        if callback is not None and not callable(callback):
            raise TypeError(
                f"`callback` must be a function of (trainer, result), not {callback!r}."
            )
        if not isinstance(every, numbers.Integral) or every < 1:
            raise ValueError(f"`every` is a whole number of steps, at least 1, and is {every!r}.")
        bound = None if callback is None else functools.partial(callback, self)
        with ShortTraceback():
            return fit(self._run, batches, self._spare, steps, progress, bound, every)

    def evaluate(self, fun: Callable[..., _T], /, *args: Any, **kwargs: Any) -> _T:
        """Call `fun(model, *args, **kwargs)` on the current model, and copy nothing large.

        It is compiled once for each function, as by `filter_jit`, so reuse one rather than write a
        new `lambda` each time. What it changes in an NNX model is not kept. If `fun` is the loss,
        a `Precomputed` may stand in for the batch.

        Returns:
            What `fun` returns.
        """
        with ShortTraceback(), self._run.locked():
            now = self._run.ready()
            arrays = now.peek(PARAMS)
            if cached := precomputed_in((args, kwargs), self._run.options.objective.has_state):
                args = *args[:-1], self._run.stamps.checked(now.layout, fun, cached)
            result = self._evaluate(expose_self(fun), arrays, now.placed_rest(), args, kwargs)
            if not set(map(id, arrays)).isdisjoint(map(id, flatten(result)[0])):
                now.read(PARAMS)
            return result

    def replace(
        self,
        *,
        model: _Model | None = None,
        params: PyTree = None,
        optimizer: Optimizer | None = None,
        opt_state: PyTree = None,
        state: PyTree = None,
    ) -> None:
        """Change what is given, in place, and keep the rest. Like arrays do not recompile.

        Args:
            model: A model with the same names and shapes, such as a pruned one. An element that
                is unchanged keeps its master. Under an adapter, pass `params` instead. With a
                mutable leaf, such as a config object, the step compiles again.
            params: A tree like `trainer.params`, inside any bounds.
            optimizer: Another optimiser, such as one with a new learning rate. Each state in its
                chain is kept if the old one had a state of that type and those shapes. Injected
                hyperparameters are the new one's. Moments that are lost get a warning.
            opt_state: A tree like `trainer.opt_state`.
            state: The loss's next state.

        Raises:
            ValueError: Something does not fit. The trainer is then as it was.
        """
        if state is not None and not self._run.options.objective.has_state:
            raise ValueError("This trainer's loss takes no `state`. Make a new Trainer with one.")

        def replaced(old: TrainState) -> TrainState:
            new = old if model is None else with_model(old, model)
            if params is not None:
                new = with_params(new, params)
            if optimizer is not None:
                is_kept = opt_state is None and old.has_history()
                new = with_optimizer(new, with_extra_args(optimizer), is_kept)
            if opt_state is not None:
                new = with_opt_state(new, opt_state, old.cohorts)
            elif model is not None or params is not None:
                new = after_new_values(old, new)
            return new if state is None else dataclasses.replace(new, state=state)

        # Compiled code holds what a static leaf was when it was traced.
        is_stale = any(map(may_change_in_place, flatten((model, state))[0]))
        self._run.change(replaced, recompile=is_stale)
        if is_stale:
            self._evaluate = _evaluator()

    def reselect(
        self,
        *,
        trainable: SpecLike = True,
        frozen: SpecLike = False,
        via: Via | None = None,
        fresh: bool = True,
    ) -> None:
        """Replace the selection, as for gradual unfreezing or sparse training.

        Elements that stay trainable go on exactly as before, with their masters and moments.
        Schedules keep the global step. State that is not shaped like the parameters, such as
        Adafactor's, restarts with a warning.

        Args:
            trainable: A spec for what to train from now on. To change only the rules, pass
                `trainer.selection`.
            frozen: A spec for what to leave out of that.
            via: The rules from now on. `None` keeps them. An adapted leaf that stops training,
                or gets another adapter or key, keeps its merged value.
            fresh: Start new elements as a fresh optimiser would, with a step count of their own.
                With `False` they get initial moments under the global count. Then many calls cost
                no more than one, and a scattered mask of as many elements does not recompile.
        """
        rules = None if via is None else as_rules(via)
        self._run.change(lambda old: reselected(old, trainable, frozen, rules, fresh))

    def save(self, file: str | os.PathLike[str], whole: bool = True) -> None:
        """Write the run: the model, its masters, both states, the selection and the step count.

        It may be called from another thread, or from a signal handler.

        Args:
            file: The path to write. If that fails, an older file there is intact.
            whole: With `False`, leave out the frozen values that are still those of the model
                that the trainer was made with. `restore` then takes them from its own trainer.
        """
        with self._run.locked():
            write = checkpoint.writer(self._run.finished().train_state(), whole)
        write(file)  # Steps may go on meanwhile.

    def restore(self, file: str | os.PathLike[str]) -> None:
        """Go on from a file that `save` wrote, bit for bit and with its selection.

        The trainer must have the same kind of model, state, optimiser and rules. Numbers that an
        optimiser only closes over, such as a plain learning rate, cannot be checked, and stay this
        trainer's. Injected hyperparameters are state, and become the file's.

        Args:
            file: The path to read.

        Raises:
            ValueError: The file is damaged or does not fit, or this trainer does not have the
                frozen values that the file left out. The trainer is then as it was.
        """
        self._run.restore(functools.partial(checkpoint.restore, file))

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _REPLACEABLE:
            raise AttributeError(f"To change a trainer's {name}, call trainer.replace({name}=...).")
        super().__setattr__(name, value)

    def __repr__(self) -> str:
        return f"<Trainer at step {self.steps:,}, training {self.selection.size:,} elements>"


def _evaluator() -> Callable[..., Any]:
    """A new function each time, so that its compiled code is freed with the trainer."""

    def evaluate(fun: Any, arrays: list[Array], rest: Rest, args: Any, kwargs: Any) -> Any:
        params = layout_of(rest).as_params(arrays)
        with jax.sharding.use_abstract_mesh(mesh_of_traced((arrays, rest))):
            return call_combined(fun, params, rest, args, kwargs)[0]

    return filter_jit(evaluate)


def _numpy_originals(
    given: list[Any], copies: list[Any]
) -> dict[int, tuple[np.ndarray, np.ndarray]]:
    """By position, each NumPy array that the caller passed, and the trainer's copy of it."""
    pairs = enumerate(zip(given, copies, strict=True))
    return {position: pair for position, pair in pairs if pair[0] is not pair[1]}


def _warn_of_collections(outline: Outline, picks: list[Pick]) -> None:
    nodes = [
        child
        for parent in outline.root.walk()
        for child in parent.children or ()
        if is_linen_collection(child.value, child.label, parent.value)
    ]
    if names := [quoted(n.name) for n in nodes if any(picks[p] is not False for p in n.positions)]:
        warn(
            f'`trainable` is True, so {listed(names)} will train beside "params". If only that '
            "collection should, name it in `trainable`; to train all, pass trainable=is_parameter."
        )
