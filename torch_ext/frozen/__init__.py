"""Layers for inference on the CPU, whose weights are packed once, and their streams."""

from torch_ext.frozen._base import FrozenLayer
from torch_ext.frozen._freeze import freeze
from torch_ext.frozen._stream import Stream

__all__ = ["FrozenLayer", "Stream", "freeze"]
