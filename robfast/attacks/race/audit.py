"""The audit: stronger searches, of several kinds, on a few samples that the race gave up on.

Nearly all misses are among the survivors that came close, so those are drawn more often.
"""

from collections.abc import Sequence
from hashlib import blake2b

from robfast.attacks.race.candidates import Candidates
from robfast.attacks.race.efforts import AUDIT_ROUNDS, AUDIT_TARGETS, Effort, Round
from robfast.attacks.run import Move, Note, Plan, Rule, Run, Sample, Search, Step, judged_to_the_end
from robfast.attacks.square import square_plan
from robfast.core import losses

OTHERS_SHARE = 1 / 4  # of the rate at which close survivors are drawn

# Neither has a target or a soft slope: conjugate true gradients, and Square's queries.
CONJUGATE_STEPS = judged_to_the_end([Step(1 - i / 12) for i in range(12)])
UNTARGETED_PLANS = (
    Plan(CONJUGATE_STEPS, losses.margin, Move.BOX, Rule.HS, beta_floor=0, unsquashed=True),
    square_plan(20, losses.margin, pace=45, unsquashed=True),
)


def uniform(seed: int, index: int) -> int:
    """A uniform 64-bit number that depends on the seed and the sample's id alone."""
    return int.from_bytes(blake2b(b"%d %d" % (seed, index), digest_size=8).digest())


def is_drawn(seed: int, index: int, share: float) -> bool:
    return uniform(seed, index) < share * 2**64


def audit_targets(sample: Sample, rivals: Sequence[int]) -> list[int]:
    """With many classes, a quarter come from beyond those that the race looks at."""
    near_count = AUDIT_TARGETS * 3 // 4
    near = list(rivals[:near_count])
    far = list(rivals[near_count:])
    if far:
        first = uniform(sample.seed, sample.id) % len(far)
        far = far[first:] + far[:first]
    return (near + far)[:AUDIT_TARGETS]


def audit_rounds(effort: Effort, roughness: float, gap: float) -> list[Round]:
    """Without the last, if the race has already given this sample a longer one."""
    rounds = list(AUDIT_ROUNDS)
    had_last_round = bool(effort.rounds) and gap <= effort.rounds[-1].limit(roughness)
    if not (had_last_round and effort.outlasts_audit):
        rounds.append(effort.audit)
    return rounds


def audit(
    sample: Sample, rivals: Sequence[int], roughness: float, gap: float, effort: Effort
) -> Search:
    if gap <= effort.audit.limit(roughness):
        sample.notes.add(Note.CLOSE)
        share = effort.audited
    else:
        share = effort.audited * OTHERS_SHARE
    if is_drawn(sample.seed, sample.id, share):
        yield from stronger_search(sample, rivals, roughness, gap, effort)


def stronger_search(
    sample: Sample, rivals: Sequence[int], roughness: float, gap: float, effort: Effort
) -> Search:
    sample.notes.add(Note.AUDITED)
    yield [Run(plan, shelf=shelf) for shelf, plan in enumerate(UNTARGETED_PLANS)]
    candidates = Candidates(sample)
    candidates.enter(audit_targets(sample, rivals))
    yield from candidates.halve(audit_rounds(effort, roughness, gap), roughness)
    sample.notes.add(Note.AUDIT_SURVIVED)
