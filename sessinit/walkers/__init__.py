"""One `Walker` for each way in which files record a model's structure. It shows file and model as alike trees."""

from sessinit.conventions.writers import Structure
from sessinit.matching.walker import Walker
from sessinit.walkers.keras_groups import KerasGroups
from sessinit.walkers.keras_names import KerasNames
from sessinit.walkers.object_graph import ObjectGraph

WALKERS: dict[object, type[Walker]] = {
    Structure.OBJECT_GRAPH: ObjectGraph,
    Structure.KERAS_GROUPS: KerasGroups,
    Structure.KERAS_NAMES: KerasNames,
}
