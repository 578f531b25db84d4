"""The audit: stronger searches, of several kinds, on a few samples that the race gave up on.

Nearly all misses are among the survivors that came close, so those are drawn more often.
"""

from collections.abc import Sequence
from hashlib import blake2b

from robfast.attacks.race.candidates import Candidates
from robfast.attacks.race.efforts import AUDIT_ROUNDS, AUDIT_TARGETS, Effort
from robfast.attacks.run import Move, Note, Plan, Rule, Run, Sample, Search, Step, judged_to_the_end
from robfast.attacks.square import square_plan
from robfast.core import losses

OTHERS_SHARE = 1 / 4  # of the rate at which close survivors are drawn

# Neither has a target or a soft slope: conjugate true gradients, and Square's queries.
FALLING = judged_to_the_end([Step(1 - i / 12) for i in range(12)])
OTHER_KINDS = (
    Plan(FALLING, losses.margin, Move.BOX, Rule.HS, beta_floor=0, unsquashed=True),
    square_plan(20, losses.margin, pace=45, unsquashed=True),
)


def uniform(seed: int, index: int) -> int:
    """A uniform 64-bit number that depends on the seed and the sample's id alone."""
    return int.from_bytes(blake2b(b"%d %d" % (seed, index), digest_size=8).digest())


def is_drawn(seed: int, index: int, share: float) -> bool:
    return uniform(seed, index) < share * 2**64


def audit(
    sample: Sample, rivals: Sequence[int], roughness: float, gap: float, effort: Effort
) -> Search:
    if is_close := gap <= effort.audit.limit(roughness):
        sample.notes.add(Note.CLOSE)
    if not is_drawn(sample.seed, sample.id, effort.audited * (1 if is_close else OTHERS_SHARE)):
        return
    sample.notes.add(Note.AUDITED)
    yield [Run(plan, shelf=shelf) for shelf, plan in enumerate(OTHER_KINDS)]
    # With many classes, a quarter of the targets come from beyond those that the race looks at.
    near = AUDIT_TARGETS * 3 // 4
    far = rivals[near:]
    turn = uniform(sample.seed, sample.id) % max(len(far), 1)
    targets = [*rivals[:near], *far[turn:], *far[:turn]][:AUDIT_TARGETS]
    candidates = Candidates(sample)
    candidates.enter(targets)
    had_last_round = any(gap <= last.limit(roughness) for last in effort.rounds[-1:])
    is_new = not (had_last_round and effort.outlasts_audit)
    yield from candidates.halve((*AUDIT_ROUNDS, *[effort.audit] * is_new), roughness)
    sample.notes.add(Note.AUDIT_SURVIVED)
