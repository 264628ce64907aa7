# mypy: ignore-errors
"""The parts of an exported file that tracing cannot give: Pillow's resizing and one operator.

A function under `@script` is compiled by onnxscript, and never run by Python.
"""

import numpy as np
import onnx
import onnx.compose
import onnxscript.optimizer
from onnxscript import DOUBLE, INT32, INT64, UINT8, ir, script
from onnxscript import opset18 as op
from PIL import Image

OPSET, _IR = op.version, 10
# Pillow's weights are whole numbers on this scale.
_UNIT = 2**22
_HALF = _UNIT // 2


@script()
def _resample(pixels: UINT8[...], length: INT64) -> UINT8[...]:
    """Bring the first axis to this length."""
    size = op.Squeeze(op.Shape(pixels, end=1))
    scale = op.Cast(size, to=DOUBLE.dtype) / op.Cast(length, to=DOUBLE.dtype)
    reach = op.Max(scale, 1.0)
    places = op.Unsqueeze(op.Cast(op.Range(0, length, 1), to=DOUBLE.dtype), [1])
    centres = (places + 0.5) * scale
    first = op.Cast(op.Max(centres - reach + 0.5, 0.0), to=INT64.dtype)
    sources = first + op.Range(0, 2 * ((size + length - 1) / length), 1)
    distances = op.Abs(op.Cast(sources, to=DOUBLE.dtype) - centres + 0.5) / reach
    tents = op.Max(1.0 - distances, 0.0) * op.Cast(sources < size, to=DOUBLE.dtype)
    weights = op.Cast(tents / op.ReduceSum(tents, [1]) * _UNIT + 0.5, to=INT32.dtype)
    rows = op.Gather(op.Flatten(pixels), op.Min(sources, size - 1))
    sums = op.MatMul(op.Unsqueeze(weights, [1]), op.Cast(rows, to=INT32.dtype))
    shape = op.Concat(op.Unsqueeze(length, [0]), op.Shape(pixels, start=1), axis=0)
    return op.Reshape(op.Cast((sums + _HALF) / _UNIT, to=UINT8.dtype), shape, allowzero=1)


@script()
def _to_height(pixels: UINT8[...], height: INT64) -> UINT8[...]:
    if op.Squeeze(op.Shape(pixels, start=1, end=2)) == height:
        result = op.Identity(pixels)
    else:
        rows = _resample(op.Transpose(pixels, perm=[1, 0, 2, 3]), height)
        result = op.Transpose(rows, perm=[1, 0, 2, 3])
    return result


@script()
def _to_width(pixels: UINT8[...], width: INT64) -> UINT8[...]:
    if op.Squeeze(op.Shape(pixels, start=2, end=3)) == width:
        result = op.Identity(pixels)
    else:
        columns = _resample(op.Transpose(pixels, perm=[2, 0, 1, 3]), width)
        result = op.Transpose(columns, perm=[1, 2, 0, 3])
    return result


def _pillow_may_start_with_rows() -> bool:
    """Newer versions do for tall images, and the order changes the rounding."""
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(9, 2), dtype=np.uint8))
    bilinear = Image.Resampling.BILINEAR
    return image.resize((9, 4), bilinear) != image.resize((9, 9), bilinear).resize((9, 4), bilinear)


def resizing(height: int, width: int) -> onnx.ModelProto:
    """A graph from `images`, N×H×W×3 bytes, to the same at this size.

    It repeats the arithmetic of Pillow's antialiased bilinear filter. ONNX's own Resize neither
    has whole-number weights nor rounds between its two passes.
    """
    rows_may_lead = _pillow_may_start_with_rows()

    @script()
    def resize(images: UINT8["batch", "height", "width", 3]) -> UINT8["batch", height, width, 3]:  # noqa: F821
        rows, columns = op.Constant(value_int=height), op.Constant(value_int=width)
        fewer_rows = op.Squeeze(op.Shape(images, start=1, end=2)) - rows
        fewer_columns = op.Squeeze(op.Shape(images, start=2, end=3)) - columns
        if op.And(fewer_rows > op.Max(2 * fewer_columns, 0), rows_may_lead):
            resized = _to_width(_to_height(images, rows), columns)
        else:
            resized = _to_height(_to_width(images, columns), rows)
        return resized

    model = onnxscript.optimizer.optimize(ir.from_proto(resize.to_model_proto(ir_version=_IR)))
    model.opset_imports.clear()
    model.opset_imports[""] = OPSET
    # So that no name is the classifier's too. onnx.compose.add_prefix misses nested graphs.
    nodes = list(model.graph.all_nodes())
    values = [value for node in nodes for value in node.outputs]
    constants = [value for graph in model.graphs() for value in graph.initializers.values()]
    for number, part in enumerate((*nodes, *values, *constants)):
        part.name = f"resize/{number}"
    return ir.to_proto(model)


def after_resizing(graph: onnx.ModelProto, height: int, width: int) -> onnx.ModelProto:
    """A graph that takes bytes of this size, made to take `images` of any size."""
    first, graph.ir_version = resizing(height, width), _IR
    joint = (first.graph.output[0].name, graph.graph.input[0].name)
    return onnx.compose.merge_models(first, graph, [joint], name="classifier", doc_string="")


def log_sigmoid(x: DOUBLE) -> DOUBLE:
    """The usual translation, log(sigmoid(x)), would round every confident image's score to 0."""
    zero, one, tiny = (op.CastLike(op.Constant(value_float=each), x) for each in (0.0, 1.0, 1e-8))
    odds = op.Exp(op.Neg(op.Abs(x)))
    return op.Sub(op.Min(x, zero), op.Where(op.Less(odds, tiny), odds, op.Log(op.Add(one, odds))))
