"""Judges each claim by a 95% interval over the pooled samples."""

import numpy as np

from benchmarks.tables import markdown
from robfast.attacks.acg import RULES
from robfast.results.statistics import wilson

Z = 1.96
SAME = 0.5  # points of success rate, within which two attacks count as equal


def mean(values):
    if len(values) < 2:
        return len(values), values.sum(), -np.inf, np.inf
    half = Z * values.std(ddof=1) / len(values) ** 0.5
    return len(values), values.mean(), values.mean() - half, values.mean() + half


def share(flags):
    if not len(flags):
        return 0, np.nan, 0, 100
    return len(flags), 100 * flags.mean(), *(100 * end for end in wilson(flags.sum(), len(flags)))


def rate_gain(ours, theirs):
    """In points. Bonett and Price's interval, which stays honest when few verdicts differ."""
    changes = 100 * (ours.astype(float) - theirs)
    return len(changes), changes.mean(), *mean(np.append(changes, [100, -100]))[2:]


def ratio(top, bottom):
    """Of two means, by the delta method."""
    value = top.mean() / bottom.mean()
    _, _, low, high = mean((top - value * bottom) / bottom.mean())
    return len(top), value, value + low, value + high


def row(measured, least=-np.inf, most=np.inf):
    """The claim is that the figure lies between `least` and `most`."""
    n, value, low, high = measured
    verdict = "holds" if least < low and high < most else "inconclusive"
    verdict = "**fails**" if high < least or low > most else verdict
    places = int(np.clip(1 - np.floor(np.log10(high - low)), 0, 3))
    interval = f" ({low:.{places}f} to {high:.{places}f})" if np.isfinite(low) else ""
    figure = f"{value:.{places}f}{interval}".replace("-", "−")
    return {"n": f"{n:,}", "measured": figure, "verdict": verdict}


def show(found):
    def gain(ours, theirs):
        return rate_gain(found["fallen", ours], found["fallen", theirs])

    def more(what, first="ACG", second="APGD"):
        return mean(found[what, first].astype(float) - found[what, second])

    def times(what, top, bottom):
        return ratio(found[what, top], found[what, bottom])

    changed = [found["changes", name] > 0 for name in ("ACG", "APGD")]
    cut = [found["cut", name] / found["moved", name] for name in ("APGD", "ACG")]
    moved = np.isfinite(cut[0] + cut[1])
    ours, theirs = found["fallen", "CR"], found["fallen", "AutoAttack"]
    correct = found["passes", "CR"] > 1
    acg = {
        "ACG breaks more than APGD, margin loss: points gained": row(gain("HS", "APGD"), 0),
        "The same with the DLR loss": row(gain("ACG, DLR", "APGD, DLR"), 0),
        "One ACG run breaks more than five of APGD": row(gain("ACG × 1", "APGD"), 0),
        "Five runs of 100 steps equal one of 500": row(gain("HS", "ACG, 500"), -SAME, SAME),
        "A step takes APGD's time, within 10%: ratio": row(
            times("seconds", "ACG", "APGD"), 0.9, 1.1
        ),
        "More samples change their likeliest wrong class: points": row(rate_gain(*changed), 0),
        "It changes more often: extra changes per sample": row(more("changes"), 0),
        "Where only ACG succeeds, most end on another class: %": row(
            share(found["apart", "only ACG"]), 50
        ),
        "ACG moves further: ratio": row(times("moved", "ACG", "APGD"), 1),
        "Projection cuts off more of APGD's step: ratio": row(
            ratio(cut[0][moved], cut[1][moved]), 1
        ),
        "ACG's Diversity Index is higher: difference": row(more("diversity"), 0),
        "Its best loss rises more after step 22: difference": row(more("late gain"), 0),
        "ACG, then APGD from ε/4, equals ACG": row(gain("to APGD", "HS"), -SAME, SAME),
        "APGD, then ACG from ε/4, equals APGD": row(gain("to ACG", "APGD"), -SAME, SAME),
        **{f"HS beats {r.upper()}": row(gain("HS", r.upper()), 0) for r in RULES if r != "hs"},
        "Clamping β at 0 weakens ACG: points lost": row(gain("HS", "HS, clamped"), 0),
        "It lowers the Diversity Index: by": row(more("diversity", "ACG", "clamped"), 0),
        "It acts in 30% to 40% of steps": row(mean(100 * found["clamped", "ACG"]), 30, 40),
        "AutoAttack is as strong with ACG-CE": row(
            gain("AutoAttack, ACG-CE", "AutoAttack"), -SAME, SAME
        ),
    }
    parts = ("apgd-ce", "apgd-t", "fab-t", "square")
    cr = {
        "CR breaks more than AutoAttack: points gained": row(gain("CR", "AutoAttack"), 0),
        "It needs under a tenth of the passes: ratio": row(times("passes", "AutoAttack", "CR"), 10),
        "It finds over 99% of AutoAttack's successes": row(share(ours[theirs & correct]), 99),
        "Other AutoAttack seeds mostly miss its extra ones: % found": row(
            mean(100 * found["again", "AutoAttack"]), most=50
        ),
        **{f"CR beats {part.upper()} alone": row(gain("CR", part), 0) for part in parts},
        "It needs fewer passes than APGD-CE: ratio": row(times("passes", "apgd-ce", "CR"), 1),
        "Relaxation helps, released form": row(gain("CR", "CR, not relaxed"), 0),
        "Relaxation helps, paper's form": row(gain("CR, paper", "CR, paper, not relaxed"), 0),
        "Relaxation helps APGD": row(gain("APGD, relaxed", "APGD × 1"), 0),
    }
    print(markdown(acg), markdown(cr), sep="\n\n")
