"""Noticing when a transform would drop what an NNX model changes in itself."""

from collections.abc import Callable
from typing import Any

from treefreeze._errors import listed, quoted, warn
from treefreeze._trees import containers
from treefreeze._trees.flatten import PyTree, flatten
from treefreeze._trees.leaves import is_array
from treefreeze._trees.outline import Outline


def watch(inputs: PyTree, transform: str) -> Callable[[PyTree], None]:
    """Note the NNX objects in `inputs`, which are the transform's own copies of the caller's.

    Returns:
        A function to call with the outputs. It warns of changes that they do not carry out.
    """
    if not containers.nnx_objects(inputs):
        return lambda _: None
    outermost = Outline(inputs, containers.is_nnx_object)
    pairs = zip(outermost.names, outermost.leaves, strict=True)
    objects = {name: value for name, value in pairs if containers.is_nnx_object(value)}
    before = {id(leaf): leaf for leaf in flatten(objects)[0]}

    def check(outputs: PyTree) -> None:
        returned = {type(holder) for _, holder, _ in _held_arrays(containers.nnx_objects(outputs))}
        lost = [
            quoted(name)
            for name, holder, leaf in _held_arrays(objects)
            if id(leaf) not in before and type(holder) not in returned
        ]
        if lost:
            warn(
                f"An NNX model changed {listed(lost)} inside {transform} and was not returned, so "
                "the change is lost. Return the model too, or use treefreeze.Trainer or nnx.jit, "
                "which carry such changes; or call model.eval() to stop them."
            )

    return check


def _held_arrays(tree: PyTree) -> list[tuple[str, Any, Any]]:
    """Each array's name, the container directly above it, and the array."""
    return [
        (child.name, node.value, child.value)
        for node in Outline(tree).root.walk()
        for child in node.children or ()
        if child.children is None and is_array(child.value)
    ]
