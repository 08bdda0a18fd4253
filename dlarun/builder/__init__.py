"""TensorRT recipes, bundles and the build cache."""
