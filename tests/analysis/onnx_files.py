"""Opening an ONNX file as its user would."""

import json

import onnx
import onnxruntime
import torch


def session_of(path):
    """A function from a batch of images to a list of outputs."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)
    return lambda images: list(map(torch.from_numpy, session.run(None, {"images": images.numpy()})))


def metadata(path):
    return {entry.key: json.loads(entry.value) for entry in onnx.load(path).metadata_props}


def assert_standard(path):
    onnx.checker.check_model(path)  # which wants every operator's domain imported
    file = onnx.load(path)
    assert {opset.domain for opset in file.opset_import} == {""} and not file.functions
