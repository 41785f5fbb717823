"""`Trainer`: a whole fine-tuning or fitting job."""

import os
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import jax
import optax
from jaxtyping import Array, Float

from treefreeze._optimizers.filtered import with_extra_args
from treefreeze._specs.coerce import SpecLike, as_spec
from treefreeze._specs.selection import Selection
from treefreeze._trainer import checkpoint, loop
from treefreeze._trainer.cohorts import Progress, carry_over
from treefreeze._trainer.objective import Objective
from treefreeze._trainer.plan import Plan
from treefreeze._trainer.run import Run, Setup
from treefreeze._transforms.wrapper import expose_self
from treefreeze._trees.flatten import PyTree

_Model = TypeVar("_Model")


class Trainer(Generic[_Model]):
    """Trains the selected part of a model, in one compiled step that reuses its buffers.

    It never invalidates or changes an array that you passed in or were handed. To make that so,
    the step after you read `model`, `state` or `opt_state` first copies their trained arrays.
    Ctrl-C waits for the current step, so the trainer can be saved or go on afterwards.

    What an NNX model changes in itself is carried from step to step, and a variable that two
    layers share is one parameter. Complex gradients are conjugated, so that they descend. The
    optimiser gets `value`, `grad` and `value_fn`, so `optax.lbfgs` works.

    Args:
        loss: `loss(model, *args, **kwargs)` gives a scalar, or `(value, aux)` with `has_aux`.
            With `state` it is `loss(model, state, *args, **kwargs)`, and gives
            `(value, new_state)` or `(value, (new_state, aux))`.
        model: Any pytree.
        optimizer: An Optax optimiser. It sees only `partition`'s selected half.
        trainable: What to train, among the parameters.
        frozen: What to leave out of that.
        has_aux: Whether the loss has an auxiliary result.
        state: What the loss updates by itself, such as batch statistics.
        donate: Reuse buffers. An error while a step runs then loses the run, and you `restore`.
            With `False` the trainer survives such errors, and each step waits for the device.
        trace: A spec for Python numbers among a step's arguments to trace, as in `filter_jit`.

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
        optimizer: optax.GradientTransformation | optax.MultiSteps,
        *,
        trainable: SpecLike = True,
        frozen: SpecLike = False,
        has_aux: bool = False,
        state: PyTree = None,
        donate: bool = True,
        trace: SpecLike = False,
    ) -> None:
        if not callable(loss):
            raise TypeError("The loss comes first: Trainer(loss, model, optimizer).")
        setup = Setup(
            Objective(expose_self(loss), has_aux, has_state=state is not None),
            with_extra_args(optimizer),
            donate,
            None if trace is False else as_spec(trace),
        )
        plan = Plan.resolve(model, trainable, frozen)
        self._run = Run(setup, plan, model, state, Progress(setup.fresh_state(plan, model)), 0)

    @property
    def model(self) -> _Model:
        """The model as trained so far. Its wholly frozen leaves are the objects that you passed."""
        return self._run.model()

    @property
    def state(self) -> PyTree:
        """The latest state from the loss, or `None` if it has none."""
        return self._run.state()

    @property
    def opt_state(self) -> PyTree:
        """The optimiser's state, which is over the selected half."""
        return self._run.progress().state

    @property
    def selection(self) -> Selection:
        """What is being trained."""
        return self._run.plan.selection

    @property
    def steps(self) -> int:
        """The number of steps taken."""
        return self._run.steps

    @property
    def fallbacks(self) -> dict[str, str]:
        """The partly selected leaves that cost a dense gradient, each with the line that is why.

        It is filled in by `step` and `lower`.
        """
        return dict(self._run.definition.fallbacks)

    def step(self, /, *args: Any, **kwargs: Any) -> Any:
        """Take one step, without waiting for the device. The arguments go to the loss.

        Returns:
            The loss before the update, or `(value, aux)` with `has_aux`.
        """
        return self._run.step((args, kwargs))

    def lower(self, /, *args: Any, **kwargs: Any) -> jax.stages.Lowered:
        """Lower the step without taking it, to read its FLOPs and memory from `.compile()`."""
        return self._run.lower((args, kwargs))

    def fit(
        self, batches: Any = None, steps: int | None = None, progress: bool = True
    ) -> Float[Array, " steps"]:
        """Take a step for each batch, and return the losses.

        Args:
            batches: An iterable. A tuple in it is spread over the loss's arguments. Leave it out
                if the loss needs no data.
            steps: Stop after this many, if the batches have not run out before.
            progress: Show a bar with the loss; in a log file, a line every ten seconds.
        """
        return loop.fit(lambda: self._run, batches, steps, progress)

    def reselect(self, *, trainable: SpecLike = True, frozen: SpecLike = False) -> None:
        """Replace the selection, as for gradual unfreezing.

        Under SGD, the Adam family and Lion, elements that stay trainable go on exactly as before,
        and new ones start as under a fresh optimiser. Schedules keep the global step. State that
        is not shaped like the parameters, such as Adafactor's, restarts with a warning.
        """
        run = self._run
        model = run.model()
        plan = Plan.resolve(model, trainable, frozen)
        if plan.selection != run.plan.selection:
            progress = Progress(run.setup.fresh_state(plan, model))
            if run.steps:
                progress = carry_over(run.progress(), run.plan, plan, progress.state, model)
            self._run = Run(run.setup, plan, model, run.state(), progress, run.steps)

    def save(self, file: str | os.PathLike[str]) -> None:
        """Write the whole run: the model, both states, the selection and the step count.

        For a small file of just the trained values, write
        `treefreeze.save(file, trainer.model, trainer.selection)`.
        """
        checkpoint.save(file, self._run)

    def restore(self, file: str | os.PathLike[str]) -> None:
        """Go on from a file that `save` wrote, bit for bit and with its selection.

        Raises:
            ValueError: The file is damaged, or is of another kind of model, state or optimiser.
                The trainer is then as it was.
        """
        self._run = checkpoint.restore(file, self._run)

    def __repr__(self) -> str:
        return f"<Trainer at step {self.steps:,}, training {self.selection.size:,} elements>"
