"""The reader for datasets prepared by TensorFlow Datasets (TFDS). It needs no TensorFlow."""
