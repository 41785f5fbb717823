"""Specs that select subtrees by where they are. One that finds nothing is a typo."""

import abc
import dataclasses
import functools
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from types import UnionType
from typing import Any

from treefreeze._errors import SelectionError, listed, printable, quoted
from treefreeze._regions.picks import Draft
from treefreeze._specs import globs
from treefreeze._specs.predicates import as_bool
from treefreeze._specs.spec import Query, Spec, display_name
from treefreeze._tree import containers
from treefreeze._tree.flatten import children
from treefreeze._tree.leaves import describe
from treefreeze._tree.outline import Node, Outline, Role

Pattern = str | re.Pattern[str] | Callable[[str], Any]


@dataclasses.dataclass(frozen=True, repr=False)
class Locator(Spec):
    """Selects everything under the nodes that any of its targets finds."""

    targets: tuple[Any, ...]
    optional: bool = False

    @abc.abstractmethod
    def _find(self, target: Any, query: Query) -> Iterable[int]:
        """The positions of the leaves that one target reaches, in the whole tree."""

    @abc.abstractmethod
    def _advice(self, target: Any, query: Query) -> str:
        """What to try when a target reaches none."""

    def _reach(self, query: Query) -> Iterator[tuple[Spec, set[int]]]:
        """Each target as a spec of its own, with the positions that it reaches."""
        for target in self.targets:
            single = dataclasses.replace(self, targets=(target,))
            key = type(self), id(target), self.optional
            if key not in query.memo:
                query.memo[key] = set(self._find(target, query))
            if not query.memo[key] and not self.optional:
                raise self._no_match(repr(single), self._advice(target, query), query)
            yield single, query.memo[key]

    def _candidates(self, query: Query) -> Collection[int]:
        if id(self) not in query.memo:
            # To name a shared parameter by one of its names is to name it by all.
            reached = (p for _, positions in self._reach(query) for p in positions)
            query.memo[id(self)] = {query.aliases.get(p, p) for p in reached}
        return query.memo[id(self)]

    def _pick(self, query: Query) -> list[Draft]:
        found = self._candidates(query)
        return [query.aliases.get(p, p) in found for p in query.positions]

    def _no_match(self, what: str, advice: str, query: Query) -> SelectionError:
        kind = type(query.outline.tree).__name__
        return SelectionError(f"{what} matches nothing in this {kind}.\n  {advice}")

    def _call(self, name: str) -> str:
        shown = [
            f'"{printable(t)}"' if isinstance(t, str) else display_name(t) for t in self.targets
        ]
        if self.optional:
            shown.append("optional=True")
        return f"{name}({', '.join(shown)})"


def _under(nodes: Iterable[Node]) -> list[int]:
    return [position for node in nodes for position in node.positions]


def _by_any_name(search: Callable[[Outline], list[int]], outline: Outline) -> list[int]:
    """Search by today's names; if that finds nothing, by those with a linen box's `.value`."""
    return search(outline) or ([] if outline.former is None else search(outline.former))


class Path(Locator):
    def _find(self, target: Any, query: Query) -> Iterable[int]:
        if isinstance(target, str):
            return self._find_glob(target, query)
        test = target.search if isinstance(target, re.Pattern) else target

        def search(outline: Outline) -> list[int]:
            return [
                position
                for position, answer in enumerate(map(test, outline.names))
                if isinstance(answer, re.Match)
                or (answer is not None and as_bool(answer, self, query, position))
            ]

        return _by_any_name(search, query.outline)

    def _find_glob(self, pattern: str, query: Query) -> list[int]:
        def search(reading: str, outline: Outline) -> list[int]:
            if outline.root not in query.memo:
                query.memo[outline.root] = globs.Finder(outline.root)
            return _under(query.memo[outline.root].find(reading))

        readings = [
            (reading, choices, _by_any_name(functools.partial(search, reading), query.outline))
            for reading, choices in globs.expand(pattern)
        ]
        used = {choice for _, choices, found in readings if found for choice in choices}
        for reading, choices, _ in readings:
            if used and (unused := choices - used) and not self.optional:
                what = f'The alternative "{printable(min(unused)[1])}" of path({quoted(pattern)})'
                raise self._no_match(
                    what, globs.no_match_advice(reading, query.outline.root), query
                )
        return [position for _, _, found in readings for position in found]

    def _advice(self, target: Any, query: Query) -> str:
        if isinstance(target, str):
            return globs.no_match_advice(next(globs.expand(target))[0], query.outline.root)
        if isinstance(target, re.Pattern):
            return globs.near_names(re.sub(r"[^\w.]", "", target.pattern), query.outline.root)
        return f"Its leaves are named {listed(list(map(repr, query.outline.names)))}."

    def __repr__(self) -> str:
        return self._call("path")


def path(*patterns: Pattern, optional: bool = False) -> Spec:
    """Select everything at or under a matching path.

    A leaf's name is its keys joined by dots, as in `layers.0.weight`.

    Args:
        *patterns: Globs, compiled regular expressions that are searched for in each leaf's name,
            or predicates on that name. A glob starts at the root and matches whole segments: `*`
            matches within one, `**` any number of them, `{4,5}` either alternative, `{26..29}`
            those four numbers, and `-1` the last item of a list or tuple, or else the highest
            numbered key.
        optional: Allow a pattern to match nothing. Otherwise that raises `SelectionError`.

    Returns:
        A spec that selects what any of the patterns matches.

    Examples:
        >>> tree = {"head": {"bias": 0.0}, "layers": [{"bias": 0.0, "w": 1.0}] * 2}
        >>> tfz.select(tree, tfz.path("head", "layers.-1.w")).paths
        ('head.bias', 'layers.1.w')
    """
    for pattern in patterns:
        if isinstance(pattern, Spec | type) or not (
            isinstance(pattern, str | re.Pattern) or callable(pattern)
        ):
            raise TypeError(
                "path() takes strings, compiled regular expressions and predicates on a name, "
                f"each as an argument of its own, not {pattern!r}."
            )
    return Path(patterns, optional)


class Instance(Locator):
    def _find(self, target: Any, query: Query) -> Iterable[int]:
        return _under(node for node in query.outline.root.walk() if isinstance(node.value, target))

    def _claims(self, query: Query) -> Iterable[int]:
        # Any NNX variable but a `Param` is state, unless its type is named and would reach nothing.
        outline = query.outline
        for target, (_, reached) in zip(self.targets, self._reach(query), strict=True):
            if not self.optional and all(outline.roles[p] is not Role.PARAMETER for p in reached):
                variables = (x for x in outline.root.walk() if containers.is_nnx_variable(x.value))
                yield from _under(x for x in variables if isinstance(x.value, target))

    def _advice(self, target: Any, query: Query) -> str:
        nodes = list(query.outline.root.walk())
        if any(isinstance(node.value, target) for node in nodes):
            return "That type is there, but holds no leaves."
        kinds = dict.fromkeys(type(node.value).__name__ for node in nodes if node.children)
        return f"Its containers are: {listed(list(kinds), 12) or 'none'}."

    def __repr__(self) -> str:
        return self._call("instance")


def instance(*types: type | UnionType, optional: bool = False) -> Spec:
    """Select everything under a node of one of these types.

    A kind of NNX variable that is no `Param` counts as state. To train it, name its own type here.

    Args:
        *types: Classes, such as `equinox.nn.LayerNorm` or `nnx.LoRAParam`.
        optional: Allow a type to match nothing. Otherwise that raises `SelectionError`.

    Returns:
        A spec that selects the leaves at or under an instance of any of the types.

    Examples:
        >>> tree = {"norm": eqx.nn.LayerNorm(4), "w": jnp.ones(4)}
        >>> tfz.select(tree, tfz.instance(eqx.nn.LayerNorm)).paths
        ('norm.weight', 'norm.bias')
    """
    for kind in types:
        if not isinstance(kind, type | UnionType):
            raise TypeError(f"instance() takes classes, each as its own argument, not {kind!r}.")
    return Instance(types, optional)


class At(Locator):
    def _find(self, target: Any, query: Query) -> Iterable[int]:
        # Equal or identical leaves cannot be told apart, so the getter gets none of them.
        # Plain objects, as in JAX's own transforms, are what every container takes for leaves.
        placeholders = {object(): position for position in range(len(query.outline.leaves))}
        try:
            stack = [target(query.outline.treedef.unflatten(list(placeholders)))]
        except (AttributeError, LookupError, TypeError) as error:
            if isinstance(error, TypeError) or type(getattr(error, "obj", None)) is object:
                advice = "It sees a placeholder for each leaf; for elements, add `& index[...]`."
            elif self.optional:
                return
            else:
                missing = getattr(error, "name", None) or str(error).strip("'")
                advice = globs.near_names(missing, query.outline.root)
            raised = f"{type(error).__name__}: {error}"
            problem = f"The getter raised {printable(raised)}\n  {advice}"
            raise self._no_match(repr(self), problem, query) from error
        while stack:
            value = stack.pop()
            if type(value) is object and value in placeholders:
                yield placeholders[value]
            elif isinstance(value, Iterator):
                stack.extend(value)
            elif (pairs := children(value)) is not None:
                stack.extend(child for _, child in pairs)
            else:
                problem = f"The getter returned {describe(value)}. {self._advice(target, query)}"
                raise self._no_match(repr(self), problem, query)

    def _advice(self, target: Any, query: Query) -> str:
        return "It must return leaves, or nodes that hold some; not None or a static field."

    def __repr__(self) -> str:
        return self._call("at")


def at(getter: Callable[[Any], Any], *, optional: bool = False) -> Spec:
    """Select the node, or the nodes, that `getter(tree)` returns.

    The getter sees placeholders for the leaves, so it chooses by position and never by value.

    Args:
        getter: A function from the tree to a node, or to several.
        optional: Allow it to find nothing. Otherwise that raises `SelectionError`.

    Returns:
        A spec that selects the leaves at or under those nodes.

    Examples:
        >>> mlp = eqx.nn.MLP(2, 2, 4, depth=1, key=jax.random.key(0))
        >>> tfz.select(mlp, tfz.at(lambda m: m.layers[-1])).paths
        ('layers.1.weight', 'layers.1.bias')
    """
    if not callable(getter):
        raise TypeError(f"at() takes a function from the tree to its nodes, not {getter!r}.")
    return At((getter,), optional)
