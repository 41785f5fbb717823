"""Say once what in a JAX pytree is trainable, down to single array elements."""

from treefreeze._errors import SelectionError
from treefreeze._files.load import load
from treefreeze._files.peft.load import load_peft
from treefreeze._files.peft.save import save_peft
from treefreeze._files.save import save
from treefreeze._halves.check import assert_frozen
from treefreeze._halves.hold import pin, stop_gradient
from treefreeze._halves.packed import Packed
from treefreeze._halves.partition import filter, partition
from treefreeze._halves.updates import apply_updates
from treefreeze._jit.jit import filter_jit
from treefreeze._optimizers.filtered import filter_optimizer
from treefreeze._optimizers.groups import groups
from treefreeze._reports.diagnose import Diagnosis, Finding, diagnose
from treefreeze._reports.plot import plot
from treefreeze._reports.summary import Summary, summary
from treefreeze._soft import soft_add, soft_set, soft_take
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
from treefreeze._split.bounds import bounded
from treefreeze._split.low_rank import LowRank, low_rank
from treefreeze._split.maps import mapped
from treefreeze._split.ravel import Unravel, ravel
from treefreeze._split.rest import Rest, combine
from treefreeze._split.rule import Rule
from treefreeze._split.split import split
from treefreeze._split.ties import tied
from treefreeze._trainer.trainer import Trainer
from treefreeze._transforms.combined import combined
from treefreeze._transforms.derivatives import (
    filter_grad,
    filter_hessian,
    filter_jacfwd,
    filter_jacrev,
    filter_value_and_grad,
)
from treefreeze._transforms.nan_safe import nan_safe

__all__ = [
    "Diagnosis",
    "Finding",
    "LowRank",
    "Packed",
    "Rest",
    "Rule",
    "Selection",
    "SelectionError",
    "Spec",
    "SpecLike",
    "Summary",
    "Trainer",
    "Unravel",
    "apply_updates",
    "assert_frozen",
    "at",
    "bounded",
    "combine",
    "combined",
    "diagnose",
    "filter",
    "filter_grad",
    "filter_hessian",
    "filter_jacfwd",
    "filter_jacrev",
    "filter_jit",
    "filter_optimizer",
    "filter_value_and_grad",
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
    "ravel",
    "save",
    "save_peft",
    "select",
    "soft_add",
    "soft_set",
    "soft_take",
    "split",
    "stop_gradient",
    "summary",
    "tied",
]
