"""Say once what in a JAX pytree is trainable, down to single array elements."""

from treefreeze._combined.combined import combined
from treefreeze._diagnose.diagnose import Diagnosis, Finding, diagnose
from treefreeze._errors import SelectionError
from treefreeze._files.load import load
from treefreeze._files.save import save
from treefreeze._filters.control import filter_cond, filter_scan
from treefreeze._filters.frozen import assert_frozen, pin, stop_gradient
from treefreeze._filters.grad import (
    filter_grad,
    filter_hessian,
    filter_jacfwd,
    filter_jacrev,
    filter_value_and_grad,
)
from treefreeze._filters.jit import filter_jit
from treefreeze._filters.partition import combine, filter, partition
from treefreeze._filters.updates import apply_updates
from treefreeze._filters.vmap import filter_vmap
from treefreeze._nan_safe.nan_safe import nan_safe
from treefreeze._optim.filter_optimizer import filter_optimizer
from treefreeze._optim.groups import groups
from treefreeze._peft.load import load_peft
from treefreeze._peft.save import save_peft
from treefreeze._precompute.precompute import Precomputed, precompute
from treefreeze._regions.region import Packed
from treefreeze._reports.plot import plot
from treefreeze._reports.summary import Summary, summary
from treefreeze._rules.adapted import adapted
from treefreeze._rules.bounded import bounded
from treefreeze._rules.derived import derived
from treefreeze._rules.low_rank import LowRank, low_rank
from treefreeze._rules.mapped import mapped
from treefreeze._rules.quantized import quantized
from treefreeze._rules.rule import Rule
from treefreeze._rules.tied import tied
from treefreeze._soft.indexing import soft_add, soft_set, soft_take
from treefreeze._soften.soften import soften
from treefreeze._specs.coerce import SpecLike
from treefreeze._specs.elements import index, mask
from treefreeze._specs.locators import at, instance, path
from treefreeze._specs.predicates import (
    is_array,
    is_array_like,
    is_inexact_array,
    is_inexact_array_like,
    is_parameter,
    leaf,
)
from treefreeze._specs.resolve import select
from treefreeze._specs.selection import Selection
from treefreeze._specs.spec import Spec
from treefreeze._split.ravel import Unravel, ravel
from treefreeze._split.split import Rest, split
from treefreeze._trainer.trainer import Trainer
from treefreeze._uncertainty.uncertainty import Uncertainty, uncertainty

__all__ = [
    "Diagnosis",
    "Finding",
    "LowRank",
    "Packed",
    "Precomputed",
    "Rest",
    "Rule",
    "Selection",
    "SelectionError",
    "Spec",
    "SpecLike",
    "Summary",
    "Trainer",
    "Uncertainty",
    "Unravel",
    "adapted",
    "apply_updates",
    "assert_frozen",
    "at",
    "bounded",
    "combine",
    "combined",
    "derived",
    "diagnose",
    "filter",
    "filter_cond",
    "filter_grad",
    "filter_hessian",
    "filter_jacfwd",
    "filter_jacrev",
    "filter_jit",
    "filter_optimizer",
    "filter_scan",
    "filter_value_and_grad",
    "filter_vmap",
    "groups",
    "index",
    "instance",
    "is_array",
    "is_array_like",
    "is_inexact_array",
    "is_inexact_array_like",
    "is_parameter",
    "leaf",
    "load",
    "load_peft",
    "low_rank",
    "mapped",
    "mask",
    "nan_safe",
    "partition",
    "path",
    "pin",
    "plot",
    "precompute",
    "quantized",
    "ravel",
    "save",
    "save_peft",
    "select",
    "soft_add",
    "soft_set",
    "soft_take",
    "soften",
    "split",
    "stop_gradient",
    "summary",
    "tied",
    "uncertainty",
]
