"""The choice among the answers of matchers and of naming schemes, on listings that are made by hand."""

from sessinit.conventions.writers import Structure
from sessinit.core import live
from sessinit.core.entries import Entry
from sessinit.core.faults import Kind
from sessinit.core.live import Holder, Model, Name, Variable
from sessinit.core.stored import Listing, Saved
from sessinit.matching.options import Options
from sessinit.matching.request import Request
from sessinit.planning.matchers import choose


def chosen(stored, variables, has_tree=False):
    """Each side gives the variables' own names by their attributes."""
    entries = {key: Entry(key, (3,), "float32", label=key, variable_name=name) for key, name in stored.items()}
    listing = Listing("file", "checkpoint", entries)
    if has_tree:
        listing.tree, listing.structure = Saved(dict(entries)), Structure.OBJECT_GRAPH
    children = {
        key: Variable(key, (3,), "float32", own_name=name, other_names=(Name(live.ATTRIBUTES, key),))
        for key, name in variables.items()
    }
    model = Model(list(children.values()), [live.ATTRIBUTES, live.VARIABLE_NAMES], Holder(children=dict(children)))
    pairing = choose(Request(listing, model, Options()))
    return {pair.variable.name: pair.value.name for pair in pairing.pairs}, pairing


def test_a_complete_structure_stands_whatever_the_names_say():
    pairs, pairing = chosen({"a": "x", "b": "y"}, {"a": "y", "b": "x"}, has_tree=True)
    assert pairs == {"a": "a", "b": "b"} and pairing.scheme == "object graph"


def test_names_win_where_they_hold_the_pairs_of_the_structure_and_more():
    pairs, pairing = chosen({"a": "x", "old": "y"}, {"a": "x", "new": "y"}, has_tree=True)
    assert pairs == {"a": "a", "new": "old"} and "variable names" in pairing.scheme


def test_more_pairs_do_not_win_against_a_pair_of_the_structure():
    pairs, _ = chosen({"a": "x", "b": "y", "c": "z"}, {"a": "y", "d": "x", "e": "z"}, has_tree=True)
    assert pairs == {"a": "a"}


def test_two_schemes_of_equal_reach_keep_only_the_pairs_that_they_share():
    pairs, pairing = chosen({"a": "", "b": "", "c": ""}, {"a": "b", "b": "a", "c": "c"})
    assert pairs == {"c": "c"} and [doubt.kind for doubt in pairing.doubts] == [Kind.AMBIGUOUS]


def test_a_chance_match_in_another_scheme_does_not_spoil_a_complete_one():
    pairs, pairing = chosen({"a": "", "b": "", "c": ""}, {"a": "b", "b": "y", "c": "z"})
    assert pairs == {"a": "a", "b": "b", "c": "c"} and not pairing.doubts
