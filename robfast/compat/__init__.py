"""Stand-ins for other tools' entry points, so that changing one import is enough."""

from robfast.compat import torchattacks
from robfast.compat.autoattack import AutoAttack
from robfast.compat.cr import CRAttack
from robfast.compat.robustbench import benchmark

__all__ = ["AutoAttack", "CRAttack", "benchmark", "torchattacks"]
