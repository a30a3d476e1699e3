"""Running the stages of a model on ONNX Runtime."""
