"""The gate, on tables of records."""

from dataclasses import replace

import pytest

from softfuzz.baseline.compare import Observed, compare
from softfuzz.baseline.regions import Spot
from softfuzz.core.records import VALUES, Known, Region, Reproducer

pytestmark = pytest.mark.usefixtures("one_search")

# A kernel that is up to 1,000 budgets off on logits over 64, in 40 of the sweep's `wide` rows.
KNOWN = Known(
    "k",
    "softmax",
    "float32",
    limits=(),
    regions=(Region(VALUES, high=64, budgets=1e4),),
    onsets={"overflow": 88.0},
    inputs="sweep",
    answered=1000,
    swept={"inaccurate": {"wide": ("2-33", 40, 1000.0)}},
    rows="f",
)
SPOT = Spot(VALUES, n=0, high=256, depth=0, gap=0, special=False, strided=False)
WIDE = ("inaccurate", "wide", 9)
REPRODUCER = Reproducer("inaccurate", None, "x", 100.0, ())


def changes(entry=KNOWN, recorded=KNOWN, **observed):
    return compare([recorded], Observed(entry, **observed))


@pytest.mark.parametrize(
    ("known", "new"),
    [
        ({"spots": {SPOT: 1e4}}, {"spots": {SPOT: 2e4}}),
        ({"spots": {SPOT._replace(high=64): 5}}, {"spots": {SPOT._replace(high=32): 5}}),
        ({"spots": {SPOT._replace(n=17): 5}}, {"spots": {SPOT._replace(kind="crash"): 5}}),
        ({"worst": {WIDE: 2000}}, {"worst": {WIDE: 2100}}),
        ({"worst": {(*WIDE[:2], 33): 5}}, {"worst": {(*WIDE[:2], 34): 5}}),
        ({"worst": {("inaccurate", "zeros", 9): 3}}, {"worst": {("inaccurate", "zeros", 9): 5}}),
        (
            {"worst": {WIDE: 5}, "plain_rows": {WIDE[:2]: 46}},
            {"worst": {WIDE: 5}, "plain_rows": {WIDE[:2]: 47}},
        ),
        ({"listed": {3: 1e3}}, {"listed": {4: 1e3}}),
        ({"listed": {4: 5, 5: 5}}, {"listed": {4: 5, 5: 5, 6: 5}}),
        ({"reproducers": {REPRODUCER: 200}}, {"reproducers": {REPRODUCER: 250}}),
        (
            {"entry": replace(KNOWN, onsets={"overflow": 80.0})},
            {"entry": replace(KNOWN, onsets={"overflow": 70.0})},
        ),
        ({"narrowed": True}, {"narrowed": True, "recorded": replace(KNOWN, inside="float32")}),
    ],
)
def test_each_rule_has_an_edge(known, new):
    assert not changes(**known)
    assert changes(**new)


def test_an_error_of_a_tenth_may_not_grow_to_a_half():
    assert changes(worst={WIDE: 5000}) == {WIDE: "errors on `wide` rows were 5 times smaller"}


def test_another_sweep_is_compared_by_regions_alone():
    other = replace(KNOWN, inputs="another")
    assert not changes(other, worst={WIDE: 5000}, spots={SPOT: 5000})
    assert changes(other, spots={SPOT._replace(high=0): 5})


def test_the_entry_for_the_same_limits_overrules_the_others():
    sound = replace(KNOWN, limits=("--max-n 8",), regions=())
    assert compare([KNOWN, sound], Observed(sound, {SPOT: 5}))
    assert not compare([KNOWN, sound], Observed(KNOWN, {SPOT: 5}))
