"""Whether new weights may go live."""

from collections.abc import Mapping

from outsize.serving.inference.learning.candidate import Score

LIVE, WAITING, SET_ASIDE = "live", "waiting", "set aside"
NEW, EARLIER, VALIDATION = "new", "earlier", "validation"
# New examples on which the live model does this much worse than on its validation are a shift, or are wrong.
_SUSPECT = 2


def verdict(before: Mapping[str, Score], after: Mapping[str, Score], best: float, tolerance: float) -> tuple[str, str]:
    """`LIVE`, `WAITING` or `SET_ASIDE`, and the reason.

    Wrong labels are also wrong where they are held out, so gains on the new examples cannot make up for a loss on the
    trusted ones. The validation is held against its `best` value, or small losses would add up.
    """
    for name, level in {VALIDATION: best, EARLIER: before[EARLIER].value if EARLIER in before else None}.items():
        allowed = tolerance * abs(level or 0) + (before[name].noise if name == EARLIER and level is not None else 0)
        if level is not None and not after[name].value <= level + allowed:
            return SET_ASIDE, f"the score on the {name} data would go from {level:.4g} to {after[name].value:.4g}"
    gains = {name: before[name].value - after[name].value for name in before}
    if gains[NEW] > 2 * max(before[NEW].noise, after[NEW].noise) and sum(gains.values()) >= 0:
        return LIVE, f"the score on the new data goes from {before[NEW].value:.4g} to {after[NEW].value:.4g}"
    if before[NEW].value - 2 * before[NEW].noise > _SUSPECT * abs(before[VALIDATION].value):
        return SET_ASIDE, "the model does badly on them, and learning from them does not help"
    return WAITING, "they bring no clear gain yet"
