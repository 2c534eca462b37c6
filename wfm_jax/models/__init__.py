"""Encoders, their tokenizers and backbones, and decoders. None depends on a loss or a mesh."""
