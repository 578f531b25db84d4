"""The public names, which `robfast` loads from here when one is first used."""

from robfast import kernels, tasks
from robfast.attacks.acg import ACG
from robfast.attacks.apgd import APGD
from robfast.attacks.cr import CR
from robfast.attacks.pgd import FGSM, PGD
from robfast.attacks.race import Race
from robfast.attacks.rays import RayS
from robfast.attacks.square import Square
from robfast.auditing import audit
from robfast.auditing.report import AuditReport
from robfast.core.errors import InputError, RobfastError, RobfastWarning
from robfast.core.objective import Objective
from robfast.core.threat import Threat
from robfast.corruption import corruptions
from robfast.curves import curve
from robfast.evaluation import Evaluator, evaluate
from robfast.perturbation import perturb
from robfast.profiling import profile
from robfast.results.corruptions import Corruptions
from robfast.results.curve import Curve
from robfast.results.result import Result
from robfast.results.stored import load

__all__ = [
    "ACG",
    "APGD",
    "CR",
    "FGSM",
    "PGD",
    "AuditReport",
    "Corruptions",
    "Curve",
    "Evaluator",
    "InputError",
    "Objective",
    "Race",
    "RayS",
    "Result",
    "RobfastError",
    "RobfastWarning",
    "Square",
    "Threat",
    "audit",
    "corruptions",
    "curve",
    "evaluate",
    "kernels",
    "load",
    "perturb",
    "profile",
    "tasks",
]
