"""ONNX: DLA rules, rewrites, splitting, quantisation and the reference run."""
