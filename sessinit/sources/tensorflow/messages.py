"""The fields of TensorFlow's messages that we use. Its own compiled ones would import all of TensorFlow.

Names are declared as bytes, since nothing makes a writer keep to UTF-8, and so are packed floats, which NumPy reads.
"""

import functools
from typing import Any

Message = Any  # protobuf makes the classes at run time

# A field is "name number type"; a * after the type makes it repeated.
_SCHEMA = {
    "Dim": ["size 1 int64"],
    "Shape": ["dim 2 Dim*"],
    "Extent": ["start 1 int64", "length 2 int64"],
    "Slice": ["extent 1 Extent*"],
    "Tensor": [
        *("dtype 1 int32", "tensor_shape 2 Shape", "tensor_content 4 bytes", "float_val 5 bytes*"),
        *("double_val 6 bytes*", "int_val 7 int64*", "string_val 8 bytes*", "scomplex_val 9 bytes*"),
        *("int64_val 10 int64*", "bool_val 11 int64*", "dcomplex_val 12 bytes*", "half_val 13 int64*"),
        *("uint32_val 16 int64*", "uint64_val 17 int64*", "float8_val 18 bytes*"),
    ],
    "Version": ["producer 1 int32"],
    "BundleHeader": ["num_shards 1 int32", "endianness 2 int32", "version 3 Version"],
    "BundleEntry": [
        *("dtype 1 int32", "shape 2 bytes", "shard_id 3 int32", "offset 4 int64", "size 5 int64"),
        *("crc32c 6 fixed32", "slices 7 Slice*"),
    ],
    "SliceMeta": ["name 1 bytes", "shape 2 Shape", "type 3 int32"],
    "SlicesMeta": ["tensor 1 SliceMeta*"],
    "SavedSlice": ["name 1 bytes", "slice 2 Slice", "data 3 Tensor"],
    "SavedTensorSlices": ["meta 1 SlicesMeta", "data 2 SavedSlice"],
    "Reference": ["node_id 1 int32", "local_name 2 bytes"],
    "Attribute": ["full_name 2 bytes", "checkpoint_key 3 bytes"],
    "SlotReference": ["original_variable_node_id 1 int32", "slot_name 2 bytes", "slot_variable_node_id 3 int32"],
    "TrackableObject": ["children 1 Reference*", "attributes 2 Attribute*", "slot_variables 3 SlotReference*"],
    "TrackableObjectGraph": ["nodes 1 bytes*"],  # parsed one by one, which takes less memory
    "FunctionName": ["name 1 bytes"],
    "AttrValue": ["s 2 bytes", "i 3 int64", "f 4 float", "b 5 bool", "tensor 8 Tensor", "func 10 FunctionName"],
    "Attr": ["key 1 bytes", "value 2 AttrValue"],
    "Node": ["name 1 bytes", "op 2 bytes", "input 3 bytes*", "attr 5 Attr*"],
    "Argument": ["name 1 bytes"],
    "Signature": ["name 1 bytes", "input_arg 2 Argument*"],
    "Function": ["signature 1 Signature", "node_def 3 Node*"],
    "Library": ["function 1 Function*"],
    "Graph": ["node 1 Node*", "library 2 Library"],
    "ConcreteFunction": ["bound_inputs 2 int32*"],
    "NamedFunction": ["key 1 bytes", "value 2 ConcreteFunction"],
    "SavedObjectGraph": ["concrete_functions 2 NamedFunction*"],
    "MetaInfo": ["tags 4 bytes*"],
    "MetaGraph": ["meta_info_def 1 MetaInfo", "graph_def 2 Graph", "object_graph_def 7 SavedObjectGraph"],
    "SavedModel": ["meta_graphs 2 MetaGraph*"],
    "CheckpointState": ["model_checkpoint_path 1 bytes", "all_model_checkpoint_paths 2 bytes*"],
}


@functools.cache
def _classes() -> dict[str, Any]:
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

    Field = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="sessinit.proto", package="sessinit")
    for message_name, fields in _SCHEMA.items():
        message = file.message_type.add(name=message_name)
        for name, number, declared in map(str.split, fields):
            kind = declared.rstrip("*")
            label = Field.LABEL_REPEATED if declared.endswith("*") else Field.LABEL_OPTIONAL
            field = message.field.add(name=name, number=int(number), label=label)
            if kind in _SCHEMA:
                field.type, field.type_name = Field.TYPE_MESSAGE, f".sessinit.{kind}"
            else:
                field.type = getattr(Field, f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return {name: message_factory.GetMessageClass(pool.FindMessageTypeByName(f"sessinit.{name}")) for name in _SCHEMA}


def make(kind: str, **fields: object) -> Message:
    return _classes()[kind](**fields)


def parse(kind: str, data: bytes | bytearray | memoryview) -> Message:
    """Raises ValueError, as every parser here does for malformed bytes."""
    cls = _classes()[kind]
    try:
        return cls.FromString(bytes(data))
    except Exception as error:
        raise ValueError(str(error)) from error


def parse_text(kind: str, text: str) -> Message:
    from google.protobuf import text_format

    try:
        return text_format.Parse(text, make(kind), allow_unknown_field=True)
    except text_format.ParseError as error:
        raise ValueError(str(error)) from error


def text(name: bytes) -> str:
    return name.decode("utf-8", "surrogateescape")
