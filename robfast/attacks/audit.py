"""The audit: a larger search of a few samples that the race gave up on, which prunes nothing."""

from functools import cache
from hashlib import blake2b

from robfast.attacks.cooling import Cooling, cooling_plan
from robfast.attacks.run import Move, Note, Plan, Run, Sample, Search
from robfast.attacks.scores import Scores
from robfast.attacks.square import square_plan
from robfast.losses import Loss

TARGETS = 9
RUNS = TARGETS + 2
QUERIES = 30


def draw(sample: Sample) -> int:
    """A uniform 64-bit number that depends on the seed and the sample's id alone."""
    return int.from_bytes(blake2b(b"%d %d" % (sample.seed, sample.id), digest_size=8).digest())


@cache
def quick_square(loss: Loss) -> Plan:
    return square_plan(QUERIES, loss, pace=30)


def audit(sample: Sample, scores: Scores, share: float) -> Search:
    if (number := draw(sample)) >= share * 2**64:
        return
    sample.notes.add(Note.AUDITED)
    rivals = sample.rivals(scores.logits)
    # With many classes, a third of the targets come from beyond those that the race looks at.
    near = TARGETS * 2 // 3
    far = rivals[near:]
    turn = number % max(len(far), 1)
    targets = (rivals[:near] + far[turn:] + far[:turn])[:TARGETS]
    targeted = cooling_plan(Cooling(6, noise=1, start=Move.BALL), scores.targeted_margin)
    untargeted = cooling_plan(Cooling(20, start=Move.BOX), scores.margin)
    runs = [(untargeted, 0), (quick_square(scores.margin), 0), *((targeted, t) for t in targets)]
    yield [Run(plan, target, shelf) for shelf, (plan, target) in enumerate(runs)]
    sample.notes.add(Note.AUDIT_SURVIVED)
