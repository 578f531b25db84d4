"""The step-size schedule that APGD and ACG share."""

from robfast.attacks.run import Step, judged_to_the_end


def checkpointed_steps(count: int) -> list[Step]:
    """Steps of 2ε, with checkpoints at shrinking gaps: for 100 steps, after 22, 41, 57, 70, …"""
    gap, shrink, shortest = (max(count * percent // 100, 1) for percent in (22, 3, 6))
    checkpoints, at = set(), gap
    while at < count:
        checkpoints.add(at)
        gap = max(gap - shrink, shortest)
        at += gap
    return judged_to_the_end([Step(2.0, checkpoint=i in checkpoints) for i in range(count)])
