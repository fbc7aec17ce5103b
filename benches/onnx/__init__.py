"""ONNX models beside the quantizers of ONNX Runtime, which also measures every result."""
