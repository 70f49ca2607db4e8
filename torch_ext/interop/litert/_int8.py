"""Turns a float file that `to_tflite` has built into a full-integer one."""

import math
from collections.abc import Callable

import numpy
import torch
from ai_edge_litert import schema_py_generated as schema
from torch import Tensor

from torch_ext.interop.litert._calibration import Ranges
from torch_ext.interop.litert._conventions import UNIDIRECTIONAL
from torch_ext.interop.litert._file import File, Operator, Slot
from torch_ext.interop.litert._graph import buffer_of, pack

# The scales and zero points that these kernels demand of their outputs.
_FIXED = {
    "LOGISTIC": (1 / 256, -128),
    "SOFTMAX": (1 / 256, -128),
    "LOG_SOFTMAX": (16 / 256, 127),
    "TANH": (1 / 128, 0),
}
# These do not rescale; RELU6 does in LiteRT, but not in TFLite Micro.
_SAME_GRID = ("RESHAPE", "REVERSE_V2", "CONCATENATION", "RELU6")
# The first version of each operator that takes int8, where that is not 2.
_VERSIONS = {"FULLY_CONNECTED": 4, "SVDF": 3, "DEPTHWISE_CONV_2D": 3, "REVERSE_V2": 3}
_VERSIONS |= dict.fromkeys(
    ("UNIDIRECTIONAL_SEQUENCE_LSTM", "RESHAPE", "PRELU", "ELU", "HARD_SWISH", "RELU_N1_TO_1"), 1
)
_SUM_LIMIT = 2**30  # Half of int32, since rounding at most doubles a weight.
_HEADROOM = 2  # of an int16 state, for streams that go beyond the calibration
_CELL_EXPONENTS = (-15, -9)  # of the scales that LiteRT takes for a cell state
_SMALLEST_SCALE = 1e-9


def quantise(data: bytes, measured: File, ranges: Ranges) -> bytes:
    """`measured` is the same file, whose tensors `ranges` names. It stays as it is."""
    file = File(data)
    twins = dict(zip(measured.graphs[0].tensors, file.graphs[0].tensors, strict=True))
    _Quantiser(file, {twins[slot]: each for slot, each in ranges.items()}).run()
    return pack(file.model)


class _Quantiser:
    def __init__(self, file: File, ranges: Ranges) -> None:
        self._model, self._graph, self._ranges = file.model, file.graphs[0], ranges
        self._grids: dict[Slot, tuple[float, int]] = {}

    def run(self) -> None:
        self._fit(self._graph.inputs[0])
        rules: dict[str, Callable[[Operator], None]] = {
            "FULLY_CONNECTED": self._dense,
            "DEPTHWISE_CONV_2D": self._dense,
            "SVDF": self._svdf,
            "UNIDIRECTIONAL_SEQUENCE_LSTM": self._lstm,
        }
        for op in self._graph.operators:
            rules.get(op.kind, self._without_sums)(op)
            code = self._model.operatorCodes[op.entry.opcodeIndex]
            code.version = max(code.version, _VERSIONS.get(op.kind, 2))

    def _without_sums(self, op: Operator) -> None:
        if op.kind in _SAME_GRID:
            self._set(op.output, *self._grids[op.input(0)])
            return
        if op.has(1) and op.input(1).is_constant:
            self._weights(op.input(1))
        if op.kind in _FIXED:
            self._set(op.output, *_FIXED[op.kind])
        else:
            # Rescaling by a large factor would overflow.
            self._fit(op.output, self._scale(op.input(0)) / 64)

    def _dense(self, op: Operator) -> None:
        """Each output feature has its own scale."""
        input_scale, weight, bias = self._scale(op.input(0)), op.constant(1), op.constant(2)
        dim = 0 if op.kind == "FULLY_CONNECTED" else 3
        rows = weight.reshape(len(bias), -1)
        scales = _weight_scale(rows.abs().amax(1), bias.abs() / input_scale)
        self._store(op.input(1), weight, scales, torch.int8, dim)
        self._store(op.input(2), bias, input_scale * scales, torch.int32)
        self._fit(op.output, input_scale * scales.max().item())

    def _svdf(self, op: Operator) -> None:
        product_scale = self._scale(op.input(0)) * self._weights(op.input(1))
        state_scale = max(_HEADROOM * self._peak(op.input(4)) / 32767, product_scale)
        self._set(op.input(4), state_scale, 0, "INT16")
        time, bias = op.constant(2), op.constant(3)
        # A unit's sum must fit int32 even when its whole memory is saturated.
        worst = 32768 * time.reshape(len(bias), -1).abs().sum(1) + bias.abs() / state_scale
        scale = torch.maximum(time.abs().max() / 32767, worst.max() / _SUM_LIMIT)
        scale = scale.clamp(min=_SMALLEST_SCALE)
        self._store(op.input(2), time, scale, torch.int16)
        self._store(op.input(3), bias, state_scale * scale, torch.int32)
        # The output's range is the activation: the kernel only saturates, yet demands this code.
        self._fit(op.output, state_scale * scale.item())
        op.options.fusedActivationFunction = schema.ActivationFunctionType.RELU

    def _lstm(self, op: Operator) -> None:
        (operands,), input_scale = UNIDIRECTIONAL, self._scale(op.input(0))
        positions = (operands.weights[stem] for stem in ("weight_ih", "weight_hh", "bias_ih"))
        for from_input, recurrent, at in zip(*positions, strict=True):
            weight, bias = op.constant(from_input), op.constant(at)
            scale = _weight_scale(weight.abs().max(), bias.abs().max() / input_scale)
            self._store(op.input(from_input), weight, scale, torch.int8)
            self._store(op.input(at), bias, input_scale * scale, torch.int32)
            self._weights(op.input(recurrent))
        h, c = (op.input(position) for position in operands.states)
        # Directions that are joined must agree.
        h_scale = max(self._peak(self._joined(op.output)), 2**-8) / 127
        for slot in (h, op.output):
            self._set(slot, h_scale, 0)
        least, most = _CELL_EXPONENTS
        exponent = math.ceil(math.log2(max(_HEADROOM * self._peak(c) / 32768, 2**least)))
        self._set(c, 2.0 ** min(exponent, most), 0, "INT16")
        # LiteRT takes the scale of o * tanh(c) from the last of five tensors without data.
        tensors = self._model.subgraphs[0].tensors
        op.entry.intermediates = list(range(len(tensors), len(tensors) + 5))
        tensors += [schema.TensorT(shape=[0]) for _ in range(4)]
        tensors.append(schema.TensorT([0], h.entry.type, quantization=h.entry.quantization))

    def _joined(self, slot: Slot) -> Slot:
        for op in self._graph.readers[slot]:
            if op.kind in ("REVERSE_V2", "CONCATENATION"):
                return self._joined(op.output)
        return slot

    def _scale(self, slot: Slot) -> float:
        return self._grids[slot][0]

    def _peak(self, slot: Slot) -> float:
        return max(map(abs, self._ranges[slot]))

    def _fit(self, slot: Slot, least: float = 0.0) -> None:
        """Spreads int8 over the measured range. Steps below `least` would add nothing."""
        low, high = self._ranges[slot]
        scale = max((high - low) / 255, least, _SMALLEST_SCALE)
        self._set(slot, scale, -128 - round(low / scale))

    def _set(self, slot: Slot, scale: float, zero: int, type: str = "INT8") -> None:
        self._grids[slot] = (float(numpy.float32(scale)), zero)
        slot.entry.type = getattr(schema.TensorType, type)
        slot.entry.quantization = schema.QuantizationParametersT(scale=[scale], zeroPoint=[zero])

    def _weights(self, slot: Slot) -> float:
        weight = slot.read(slot.name)
        scale = _weight_scale(weight.abs().max(), torch.zeros(()))
        self._store(slot, weight, scale, torch.int8)
        return scale.item()

    def _store(
        self, slot: Slot, value: Tensor, scales: Tensor, dtype: torch.dtype, dim: int = 0
    ) -> None:
        along = [-1 if each == dim else 1 for each in range(value.dim())]
        codes = (value.double() / scales.reshape(along)).round().to(dtype)
        self._model.buffers[slot.entry.buffer] = buffer_of(codes)
        slot.entry.type = getattr(schema.TensorType, str(dtype).removeprefix("torch.").upper())
        slot.entry.quantization = schema.QuantizationParametersT(
            scale=scales.flatten().tolist(), zeroPoint=[0] * scales.numel(), quantizedDimension=dim
        )


def _weight_scale(peak: Tensor, bias_in_input_steps: Tensor) -> Tensor:
    """Coarse enough for the bias to fit int32."""
    return torch.maximum(peak / 127, bias_in_input_steps / _SUM_LIMIT).clamp(min=_SMALLEST_SCALE)
