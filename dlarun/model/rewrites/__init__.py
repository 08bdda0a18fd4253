"""Exact rewrites of ONNX graphs, a file for each family. `dlarun.model.rewrite` applies them."""
