"""How each export format is written, quantized and run. Their packages load when needed."""

import importlib
import json
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np

# From a batch of one image to its probabilities.
Inference = Callable[[np.ndarray], np.ndarray]
INPUT = "image"


class LiteRT:
    suffix = ".tflite"
    metadata_place = "class_names.json and preparation.json; unzip the file to get them"

    def convert(self, model: keras.Model, path: Path, **options: Any) -> None:
        importlib.import_module("ai_edge_litert")  # The check needs it: fail before the wait.
        _export(model, path, "litert", **options)

    def quantize(self, model: keras.Model, source: Path, path: Path) -> None:
        import tensorflow as tf

        self.convert(model, path, optimizations=[tf.lite.Optimize.DEFAULT])

    def add_metadata(self, path: Path, metadata: dict[str, Any]) -> None:
        # LiteRT's own convention for label files: an archive after the model.
        with zipfile.ZipFile(path, "a") as archive:
            for name, content in metadata.items():
                archive.writestr(f"{name}.json", json.dumps(content))

    def load(self, path: Path, threads: int) -> Inference:
        from ai_edge_litert.interpreter import Interpreter

        interpreter = Interpreter(model_content=path.read_bytes(), num_threads=threads)
        run = interpreter.get_signature_runner()
        return lambda image: next(iter(run(**{INPUT: image}).values()))


class ONNX:
    suffix = ".onnx"
    metadata_place = "JSON under class_names and preparation in the model's metadata"

    def convert(self, model: keras.Model, path: Path) -> None:
        importlib.import_module("onnxruntime")  # The check needs it: fail before the wait.
        _teach_tf2onnx_erfc()
        _export(model, path, "onnx")

    def quantize(self, model: keras.Model, source: Path, path: Path) -> None:
        from onnxruntime import quantization

        # Signed weights overflow on x86 processors without VNNI, and seven bits are less accurate.
        unsigned = quantization.QuantType.QUInt8
        quantization.quantize_dynamic(source, path, per_channel=True, weight_type=unsigned)

    def add_metadata(self, path: Path, metadata: dict[str, Any]) -> None:
        import onnx

        model = onnx.load(path)
        onnx.helper.set_model_props(model, {k: json.dumps(v) for k, v in metadata.items()})
        onnx.save(model, path)

    def load(self, path: Path, threads: int) -> Inference:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        session = onnxruntime.InferenceSession(path.read_bytes(), options)
        return lambda image: session.run(None, {INPUT: image})[0]


FORMATS: dict[str, LiteRT | ONNX] = {"litert": LiteRT(), "onnx": ONNX()}


def _export(model: keras.Model, path: Path, format: str, **options: Any) -> None:
    image = keras.InputSpec(shape=(1, *model.input_shape[1:]), dtype="float32", name=INPUT)
    model.export(str(path), format=format, verbose=False, input_signature=[image], **options)


def _teach_tf2onnx_erfc() -> None:
    """TensorFlow computes a transformer's GELU with `erfc`, which tf2onnx 1.17 can't convert."""
    from tf2onnx.handler import tf_op

    @tf_op("Erfc")
    class Erfc:
        @classmethod
        def version_9(cls, graph: Any, node: Any, **_: Any) -> None:
            one = graph.make_const(f"{node.name}/one", np.array(1, "float32"))
            erf = graph.make_node("Erf", node.input)
            node.type = "Sub"
            graph.replace_inputs(node, [one.output[0], erf.output[0]])
