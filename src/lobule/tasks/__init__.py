"""What models predict: one module for each task, the task registry, and the `Model` class."""
