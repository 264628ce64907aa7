"""A finished run as one ONNX file, from bytes of images to `predict`'s answers."""

import json
import logging
import os
import re
import textwrap
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr
from importlib.util import find_spec
from io import StringIO
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from mpt_sweep import atomic, streams
from mpt_sweep.device_images import to_input
from mpt_sweep.errors import UserError, summary
from mpt_sweep.evaluation import metrics
from mpt_sweep.evaluation.scores import LOWEST
from mpt_sweep.inference import TrainedModel, load_model
from mpt_sweep.installation import code_version
from mpt_sweep.store.folders import file_name

if TYPE_CHECKING:
    import onnx

_OUTPUTS = ("class", "probabilities", "score", "threshold", "in_distribution")
# Protobuf's limit on a file, less room for the graph.
_MOST_BYTES = 2**31 - 2**24
# How far the file may be from `predict`: in a probability, and as a share of the largest score.
_TOLERANCE = 2e-3


class _Exportable(TorchFunctionMode):
    """Restates two things that the exporter gets wrong.

    It cannot follow `.data`, and it rounds a Python number to float32 even in float64 arithmetic.
    """

    _ARITHMETIC = re.compile(r"(__r?)?(add|sub|mul|(true)?div|[gl][te]|where|clamp|normalize)(__)?")

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def widen(value: Any) -> Any:
            return torch.tensor(value, dtype=torch.float64) if type(value) is float else value

        if func == Tensor.data.__get__:  # type: ignore[attr-defined]
            return args[0].detach()
        kwargs = kwargs or {}
        is_wide = args and isinstance(args[0], Tensor) and args[0].dtype is torch.float64
        if is_wide and self._ARITHMETIC.fullmatch(getattr(func, "__name__", "")):
            limits = {name: widen(kwargs[name]) for name in kwargs.keys() & {"min", "max", "eps"}}
            args, kwargs = map(widen, args), kwargs | limits
        return func(*args, **kwargs)


class _Pipeline(nn.Module):
    def __init__(self, model: TrainedModel, score: str, keep: float) -> None:
        super().__init__()
        self.model, self._judge = model, model.judge(score, keep)
        self._threshold = torch.tensor(model.threshold(score, keep), dtype=torch.float64)

    def forward(self, pixels: Tensor) -> tuple[Tensor, ...]:
        with _Exportable():
            found = self._judge(to_input(pixels))
        found["class"] = found["class"].clamp(min=-1)
        found["threshold"] = self._threshold.clone()
        return tuple(found[name] for name in _OUTPUTS)


def export_model(
    run: str | os.PathLike[str],
    out: str | os.PathLike[str] | None = None,
    *,
    score: str | None = None,
    keep: float = metrics.USUAL_SHARE,
    model: Callable[..., Any] | str | None = None,
) -> Path:
    """Write the run in this folder as one ONNX file, and return the file's path.

    The file takes `images`, N×H×W×3 bytes of any size, and gives `class`, `probabilities`,
    `score`, `threshold` and `in_distribution`. It is kept only if onnxruntime gives the answers
    of `predict` with it. `score` and `keep` are as for `predict`, and `model` as for `load_model`.
    By default the file is named after the run and the score, in the working directory.
    """
    if not all(map(find_spec, ("onnx", "onnxscript", "onnxruntime"))):
        raise UserError("export needs ONNX's packages: pip install onnx onnxscript onnxruntime")
    if out is not None and (Path(out).suffix != ".onnx" or not Path(out).parent.is_dir()):
        raise UserError(f"{out} must be a name that ends in .onnx, in a folder that exists")
    trained = load_model(run, model)
    score = score or trained.default_score
    chosen, pipeline = trained.score_named(score), _Pipeline(trained, score, keep).eval()
    if (detector := trained.detector(score)) and detector.why_no_export:
        raise UserError(f"{score} {detector.why_no_export}. Choose another score")
    if detector and detector.needs_gradient:
        raise UserError(
            f"{score} takes a gradient for each image, which an ONNX file cannot. Choose another "
            "score, or measure the run with detector.eps=0, which leaves out the step on the image"
        )
    try:
        graph = _trace(pipeline)
        _describe(graph, trained, score, keep)
        content = graph.SerializeToString()
        del graph
        _verify(content, trained, score, keep)
    except MemoryError:
        raise
    except Exception as error:  # tracing runs the user's code, and each library has its own errors
        while error.__cause__:
            error = error.__cause__  # type: ignore[assignment]
        name = trained.record.run.settings.model.name
        raise UserError(
            f"model {name} with score {score} cannot be exported, so nothing was written: "
            f"{textwrap.shorten(summary(error), 200)}"
        ) from error
    path = Path(out or f"{trained.record.run.name}-{file_name(chosen.spec)}.onnx")
    atomic.write(path, content)
    return path


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporter logs its own affairs, and prints whole graphs when it fails."""
    before = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(StringIO()):
            yield
    finally:
        logging.disable(before)


def _trace(pipeline: _Pipeline) -> "onnx.ModelProto":
    from mpt_sweep import onnx_graphs

    size = pipeline.model.record.run.train.size
    example, free = torch.zeros(5, *size, 3, dtype=torch.uint8), ({0: torch.export.Dim.DYNAMIC},)
    with _quietly(), torch.no_grad():
        traced = torch.export.export(pipeline, (example,), dynamic_shapes=free)
        tensors = (*traced.state_dict.values(), *traced.constants.values())
        if sum(each.nbytes for each in tensors if isinstance(each, Tensor)) > _MOST_BYTES:
            raise UserError("its weights and fit exceed the 2 GB that one ONNX file can hold")
        program = torch.onnx.export(
            traced,
            input_names=["resized"],
            output_names=_OUTPUTS,
            opset_version=onnx_graphs.OPSET,
            dynamic_shapes=({0: "batch"},),
            custom_translation_table={torch.ops.aten.log_sigmoid.default: onnx_graphs.log_sigmoid},
            verbose=False,
        )
        assert program
        return onnx_graphs.after_resizing(program.model_proto, *size)


def _describe(graph: "onnx.ModelProto", model: TrainedModel, score: str, keep: float) -> None:
    """Put the run's facts in the metadata, in place of the exporter's stack traces and paths."""
    body: Any = graph.graph
    for part in (graph, body, *body.node, *body.input, *body.output, *body.value_info):
        part.ClearField("metadata_props")
    run, chosen = model.record.run, model.score_named(score)
    facts = {
        "run": run.name,
        "made_by": f"mpt-sweep {code_version()}",
        "class_names": model.class_names,
        "size": run.train.size,
        "bit_depth": model.bit_depth,
        "score": chosen.label,
        "score_options": chosen.spec.options,
        "keep": keep,
        "threshold": model.threshold(score, keep),
        "threshold_set": chosen.threshold_set,
        "settings": run.settings.flat(),
    }
    for key, value in facts.items():
        graph.metadata_props.add(key=key, value=json.dumps(value))


def _trial_images(height: int, width: int) -> Iterator[np.ndarray]:
    """Batches of several sizes, of images at the training size, above it and below it."""
    random = streams.stream("export")
    for count, rows, columns in (
        (6, height, width),
        (1, 2 * height + 1, width + 5),
        (3, height // 2 + 1, 3 * width),
    ):
        blotches = torch.from_numpy(random.uniform(0, 255, (count, 3, 4, 4)))
        smooth = nn.functional.interpolate(blotches, (rows, columns), mode="bilinear").numpy()
        yield random.normal(smooth.transpose(0, 2, 3, 1), 20).clip(0, 255).astype(np.uint8)


def _verify(content: bytes, model: TrainedModel, score: str, keep: float) -> None:
    """Raise unless onnxruntime gives the answers of `predict`, up to float32's rounding."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, torch.get_num_threads()
    session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
    threshold = model.threshold(score, keep)
    for images in _trial_images(model.shape.height, model.shape.width):
        found = dict(zip(_OUTPUTS, session.run(None, {"images": images}), strict=True))
        expected = model.predict([Image.fromarray(each) for each in images], score, keep)
        values = np.array([each.score for each in expected])
        shares = np.array([list(each.probabilities.values()) for each in expected])
        slack = _TOLERANCE * max(abs(each) for each in (0, threshold, *values) if each > LOWEST)
        chosen = shares[np.arange(len(shares)), found["class"]]
        inside = (found["score"] >= threshold) & (found["score"] > LOWEST)
        agreements = {
            "scores": np.allclose(found["score"], values, rtol=0, atol=slack),
            "probabilities": np.allclose(found["probabilities"], shares, rtol=0, atol=_TOLERANCE),
            "classes": np.allclose(chosen, shares.max(axis=1), rtol=0, atol=_TOLERANCE),
            "verdicts": found["threshold"] == threshold and all(found["in_distribution"] == inside),
        }
        if wrong := [name for name, agrees in agreements.items() if not agrees]:
            raise UserError(
                f"in onnxruntime it gives other {' and '.join(wrong)} than predict does"
            )
