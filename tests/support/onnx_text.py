"""Models with subgraphs and functions, which are easier to read in ONNX's text syntax."""

import onnx.parser


def parsed(text, opset=21, ir_version=10):
    """Functions of the model's own are in the domain `own`."""
    return onnx.parser.parse_model(
        f'<ir_version: {ir_version}, opset_import: ["": {opset}, "own": 1]>\n{text}'
    )
