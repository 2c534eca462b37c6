"""Layers and kernels from which the backbones and the convolutional encoders are built."""
