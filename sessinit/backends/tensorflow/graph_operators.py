"""The TensorFlow operators that a port may run, and what each is to the recorder."""

import re
from typing import Any

from sessinit.backends.graph import Node, Op
from sessinit.conventions import layer_settings

NodeDef = Any

VARIABLES = ("Variable", "VariableV2", "VarHandleOp")
CALLS = ("PartitionedCall", "StatefulPartitionedCall")
# Where data comes in. These are never run: their outputs are fed.
INPUTS = re.compile(r"Placeholder(V2)?|IteratorGetNext(Sync)?|QueueDequeue(Many|UpTo)?(V2)?")
QUANTISING = re.compile(r"FakeQuant\w+|Quantize\w*|(Uniform)?(Requantize|Dequantize)|UniformQuantize\w*")

_OPS = {
    Op.IDENTITY: "Identity IdentityN RefIdentity ReadVariableOp StopGradient PreventGradient Snapshot CheckNumerics "
    "EnsureShape PlaceholderWithDefault",
    Op.RESHAPE: "Reshape Squeeze ExpandDims Cast",
    Op.REGROUP: "SpaceToBatchND BatchToSpaceND SpaceToBatch BatchToSpace",
    Op.TRANSPOSE: "Transpose",
    Op.SLICE: "Slice StridedSlice",
    Op.SPLIT: "Split SplitV",
    Op.CONCAT: "Concat ConcatV2",
    Op.SHAPE: "Shape ShapeN Size Rank ZerosLike OnesLike VariableShape",
    Op.ADD: "Add AddV2 BiasAdd BiasAddV1",
    Op.SUBTRACT: "Sub",
    Op.MULTIPLY: "Mul",
    Op.DIVIDE: "RealDiv Div DivNoNan",
    Op.ROOT: "Sqrt Rsqrt",
    Op.MEAN: "Mean Sum",
    Op.ARITHMETIC: "Square SquaredDifference Pow Neg Reciprocal Inv Maximum",
    Op.MATMUL: "MatMul BatchMatMul BatchMatMulV2 BatchMatMulV3 _FusedMatMul",
    Op.EINSUM: "Einsum",
    Op.CONVOLUTION: "Conv2D Conv3D DepthwiseConv2dNative Conv2DBackpropInput Conv3DBackpropInputV2 _FusedConv2D",
    Op.GATHER: "Gather GatherV2 ResourceGather",
    Op.NORM: "FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3 BatchNormWithGlobalNormalization",
    Op.SEQUENCE: "TensorListFromTensor TensorArrayScatterV2 TensorArrayScatterV3",
    Op.LOOP: "While StatelessWhile BlockLSTM",
    Op.STEP: "Relu Relu6 LeakyRelu Elu Selu Sigmoid Tanh Softplus Softsign Softmax LogSoftmax MaxPool MaxPoolV2 "
    "MaxPool3D AvgPool AvgPool3D ResizeBilinear ResizeBicubic ResizeNearestNeighbor ResizeArea LRN",
    Op.OTHER: """
        Const NoOp Assert Variable VariableV2 VarHandleOp PartitionedCall StatefulPartitionedCall
        Assign AssignAdd AssignSub AssignVariableOp AssignAddVariableOp AssignSubVariableOp
        If StatelessIf Case StatelessCase Switch RefSwitch Merge RefMerge Enter RefEnter Exit NextIteration LoopCond
        TensorArrayV3 TensorArrayReadV3 TensorArrayWriteV3 TensorArrayGatherV3 TensorArraySizeV3 TensorArrayConcatV3
        EmptyTensorList TensorListReserve TensorListGetItem TensorListSetItem TensorListStack TensorListLength
        TensorListPushBack TensorListPopBack TensorListElementShape TensorListGather TensorListConcatV2
        TensorArraySplitV3 TensorListResize TensorListScatterIntoExistingList ControlTrigger VarIsInitializedOp
        TensorArrayV2 TensorArrayReadV2 TensorArrayWriteV2 TensorArrayGatherV2 TensorArraySizeV2 IsVariableInitialized
        OptionalNone OptionalFromValue FakeParam LSTMBlockCell GRUBlockCell
        Abs Sign Exp Expm1 Log Log1p Erf Erfc Sin Cos Tan Asin Acos Atan Atan2 Sinh Cosh Asinh Acosh Atanh Lgamma
        Floor Ceil Round Rint FloorDiv FloorMod Mod TruncateDiv TruncateMod MulNoNan Xdivy Xlogy Minimum ClipByValue
        AddN Max Min Prod All Any ArgMax ArgMin Cumsum Cumprod TopKV2 InTopKV2 L2Loss EuclideanNorm Bincount
        Equal NotEqual Less LessEqual Greater GreaterEqual LogicalAnd LogicalOr LogicalNot IsNan IsInf IsFinite
        Select SelectV2 Where Fill Range LinSpace OneHot Pack Unpack Tile BroadcastTo BroadcastArgs Bitcast
        Pad PadV2 MirrorPad Reverse ReverseV2 ReverseSequence Roll GatherNd ResourceGatherNd ScatterNd
        TensorScatterUpdate TensorScatterAdd DynamicPartition DynamicStitch ParallelDynamicStitch Unique ListDiff
        InvertPermutation MatrixBandPart MatrixDiagV3 MatrixDiagPartV3 MatrixSetDiagV3 Diag DiagPart SparseToDense
        MatrixDiag MatrixDiagPart MatrixSetDiag MatrixInverse TopK InTopK Bucketize ScaleAndTranslate
        SegmentSum SegmentMean SegmentMax UnsortedSegmentSum UnsortedSegmentMax SparseSegmentSum SparseSegmentMean
        SparseTensorDenseMatMul DepthToSpace SpaceToDepth ExtractImagePatches CropAndResize MaxPoolWithArgmax
        Dilation2D DepthwiseConv2dNativeBackpropInput FusedPadConv2D FusedResizeAndPadConv2D RGBToHSV HSVToRGB
        NonMaxSuppressionV2 NonMaxSuppressionV3 NonMaxSuppressionV4 NonMaxSuppressionV5
        FFT IFFT RFFT IRFFT FFT2D IFFT2D RFFT2D IRFFT2D Complex ComplexAbs Real Imag Conj Angle AudioSpectrogram Mfcc
        SoftmaxCrossEntropyWithLogits SparseSoftmaxCrossEntropyWithLogits
        RandomUniform RandomStandardNormal TruncatedNormal StatelessRandomUniformV2 StatelessRandomGetKeyCounter
    """,
}
ALLOWED = {name: op for op, names in _OPS.items() for name in names.split()}

# Where the inputs that the recorder expects are, if TensorFlow has them in another order.
_INPUTS = {
    "Split": [1],
    "SplitV": [0],
    "Conv2DBackpropInput": [2, 1],
    "Conv3DBackpropInputV2": [2, 1],
    "BatchNormWithGlobalNormalization": [0, 4, 3, 1, 2],
    "TensorArrayScatterV2": [2],
    "TensorArrayScatterV3": [2],
    "BlockLSTM": [1, 4, 8],
}
_KINDS = {"Depthwise": "depthwise convolution", "Backprop": "transposed convolution", "Conv": "convolution"}


def translated(message: NodeDef, outputs: list[str]) -> Node:
    name, given = message.op, message.attr
    inputs = [tensor for tensor in message.input if not tensor.startswith("^")]
    if name in _INPUTS:
        inputs = [inputs[position] for position in _INPUTS[name]]
    node = Node(ALLOWED[name], message.name, inputs, outputs)
    node.attributes["is_fused"] = "fused_ops" in given and len(given["fused_ops"].list.s) > 1
    if node.op is Op.CONCAT:
        node.inputs = inputs[1:] if name == "Concat" else inputs[:-1]
    elif node.op is Op.MATMUL:
        node.attributes["turned"] = _flag(message, "transpose_a", "adj_x"), _flag(message, "transpose_b", "adj_y")
    elif node.op is Op.EINSUM:
        node.settings = {"equation": given["equation"].s.decode()}
    elif node.op is Op.CONVOLUTION:
        node.attributes.update(channels_first=_is_channels_first(message), is_torch=False)
        node.settings = {"kind": next(kind for word, kind in _KINDS.items() if word in name), **_window(message)}
    elif node.op is Op.NORM:
        node.inputs, epsilon = _batch_norm(message, inputs)
        node.settings = {"kind": "norm", "norm": "batch", "epsilon": epsilon}
    elif node.op is Op.STEP:
        node.settings = {**layer_settings.kind_of([name]), **(_window(message) if "ksize" in given else {})}
        node.settings |= layer_settings.bounds_in_a_graph(name)
    return node


def _batch_norm(message: NodeDef, inputs: list[str]) -> tuple[list[str], float]:
    """The inputs that it really uses, and its epsilon."""
    given = message.attr
    if message.op == "BatchNormWithGlobalNormalization":
        scale = inputs[1] if _flag(message, "scale_after_normalization") else ""
        return [inputs[0], scale, *inputs[2:]], given["variance_epsilon"].f
    is_training = "is_training" not in given or given["is_training"].b
    return inputs[:3] if is_training else inputs, given["epsilon"].f if "epsilon" in given else 1e-4


def _flag(message: NodeDef, *keys: str) -> bool:
    return any(key in message.attr and message.attr[key].b for key in keys)


def _is_channels_first(message: NodeDef) -> bool:
    return "data_format" in message.attr and message.attr["data_format"].s.startswith(b"NC")


def _window(message: NodeDef) -> layer_settings.Settings:
    spatial = slice(2, None) if _is_channels_first(message) else slice(1, -1)
    stated: layer_settings.Settings = {}
    for setting, key in (("stride", "strides"), ("size", "ksize")):
        if key in message.attr:
            stated[setting] = tuple(message.attr[key].list.i[spatial])
    if message.attr["padding"].s in (b"SAME", b"VALID"):
        stated["padding"] = message.attr["padding"].s.decode().lower()
    return stated
