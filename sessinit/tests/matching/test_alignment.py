"""Pairing two rows of layers by their order, on branches that are made by hand."""

import itertools
import random

import pytest

from sessinit.core.live import Variable
from sessinit.matching import edit_distance
from sessinit.matching.branches import Branch, Order, Outliner
from sessinit.matching.ordering import Row


def rows(*sides):
    """Each side is layers with spaces between them. A width follows a colon where it is not 3."""
    outlined = Outliner()

    def layer(index, word):
        name, _, width = word.partition(":")
        kernel = Variable("kernel", (int(width or 3),), "float32")
        return Branch(key=str(index), leaves={"kernel": kernel}, kind="dense").set_name(name, ())

    return [outlined(Branch(items=[layer(*item) for item in enumerate(side.split())])).items for side in sides]


def aligned(saved, live, **how):
    row = Row(*rows(saved, live), **how).align()
    return {new.name: old.name for old, new in row.couples}, [dispute.cause for dispute in row.disputes]


def test_equal_rows_keep_their_order_whatever_their_counters():
    assert aligned("dense_7 dense_8", "dense dense_1") == ({"dense": "dense_7", "dense_1": "dense_8"}, [])


def test_a_layer_of_another_width_shows_which_one_is_new():
    pairs, disputes = aligned("dense dense_1:5", "dense_2 dense_3:9 dense_4:5")
    assert pairs == {"dense_2": "dense", "dense_4": "dense_1"} and not disputes


def test_one_of_several_equal_layers_may_be_the_removed_one():
    pairs, disputes = aligned("dense dense_1 dense_2 dense_3:5", "dense_4 dense_5 dense_6:5")
    assert pairs == {"dense_6": "dense_3"} and disputes == ["there are 4 and 3, and neither names nor shapes decide"]


def test_ignoring_the_removed_layer_settles_it():
    pairs, disputes = aligned("dense dense_1 dense_2", "dense_4 dense_5", is_ignored=lambda b: b.name == "dense_1")
    assert pairs == {"dense_4": "dense", "dense_5": "dense_2"} and not disputes


def test_order_and_shapes_that_disagree_pair_nothing():
    assert aligned("dense:4 dense_1:5", "dense_2:5 dense_3:4") == (
        {},
        ["their order says one thing, and their shapes another"],
    )


def test_order_does_not_overrule_chosen_names():
    assert aligned("encoder dense", "decoder dense_1") == ({"dense_1": "dense"}, [])


def test_counters_give_the_order_of_a_subclass_and_contradict_that_of_a_graph():
    saved, live = "dense_1 dense", "dense_2 dense_3"
    assert aligned(saved, live, order=Order.CREATION) == ({"dense_2": "dense", "dense_3": "dense_1"}, [])
    pairs, disputes = aligned(saved, live, order=Order.USE)
    assert not pairs and "another order" in disputes[0]


@pytest.mark.parametrize("seed", range(10))
def test_the_agreed_pairs_are_those_that_every_cheapest_alignment_has(seed):
    chance = random.Random(seed)
    for _ in range(30):
        saved, live = rows(*(" ".join(f"x:{chance.randint(1, 3)}" for _ in range(chance.randint(1, 5))) for _ in "ab"))
        costs = {}
        for count in range(min(len(saved), len(live)) + 1):
            for kept in itertools.product(*(itertools.combinations(range(len(row)), count) for row in (saved, live))):
                pairs = frozenset(zip(*kept, strict=True))
                gaps = len(saved) + len(live) - 2 * count
                costs[pairs] = edit_distance.ONE_EDIT * gaps + sum(
                    edit_distance.distance(saved[i], live[j]) for i, j in pairs
                )
        cheapest = [pairs for pairs, cost in costs.items() if cost == min(costs.values())]
        found = edit_distance.cheapest_alignments(saved, live, edit_distance.distance, lambda branch: branch.outline)
        assert set(found.agreed) == frozenset.intersection(*cheapest)
        assert set(found.disputed) == frozenset.union(*cheapest) - set(found.agreed)
