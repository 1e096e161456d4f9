"""ONNX models. Their operators are translated to layer ops and core ops once shapes are known."""
