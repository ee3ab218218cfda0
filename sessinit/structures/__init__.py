"""A `TreeView` for each way in which files record a model's structure. It shows the file and the model as trees."""

from sessinit.conventions.writers import Structure
from sessinit.matching.tree_view import TreeView
from sessinit.structures.keras_groups import KerasGroups
from sessinit.structures.keras_names import KerasNames
from sessinit.structures.object_graph import ObjectGraph

TREE_VIEWS: dict[object, type[TreeView]] = {
    Structure.OBJECT_GRAPH: ObjectGraph,
    Structure.KERAS_GROUPS: KerasGroups,
    Structure.KERAS_NAMES: KerasNames,
}
