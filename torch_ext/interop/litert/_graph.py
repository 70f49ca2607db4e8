"""Builds a TFLite model of one subgraph, with the flatbuffer schema that LiteRT ships."""

from collections.abc import Sequence
from typing import Any

import flatbuffers
import torch
from ai_edge_litert import schema_py_generated as schema
from torch import Tensor

ABSENT = -1  # in place of an optional input
_SCHEMA_VERSION = 3


class _AlignedBuffer(schema.BufferT):
    def Pack(self, builder: Any) -> Any:
        builder.Prep(16, len(self.data))  # The schema asks for it; its Python code does not.
        return super().Pack(builder)


class Graph:
    """Tensors go by their index. A size of -1 marks the dim that may be resized."""

    def __init__(self, steps: int, micro: bool, int8: bool) -> None:
        self.micro, self.int8 = micro, int8
        self._steps = steps
        self._tensors: list[Any] = []
        self._operators: list[Any] = []
        self._buffers = [schema.BufferT()]  # Buffer 0 is for tensors with no data.
        self._kinds: list[tuple[str, int]] = []

    def shape(self, index: int) -> list[int]:
        return list(self._tensors[index].shapeSignature)

    def tensor(self, name: str, shape: Sequence[int], **fields: Any) -> int:
        sizes = [self._steps if size == -1 else size for size in shape]
        self._tensors.append(
            schema.TensorT(name=name, shape=sizes, shapeSignature=list(shape), **fields)
        )
        return len(self._tensors) - 1

    def state(self, name: str, shape: Sequence[int]) -> int:
        return self.tensor(name, shape, isVariable=True)

    def constant(self, name: str, value: Tensor | None) -> int:
        if value is None:
            return ABSENT
        is_float = value.is_floating_point()
        value = value.detach().to("cpu", torch.float32 if is_float else torch.int32)
        self._buffers.append(buffer_of(value))
        kind = schema.TensorType.FLOAT32 if is_float else schema.TensorType.INT32
        return self.tensor(name, value.shape, type=kind, buffer=len(self._buffers) - 1)

    def operator(
        self, kind: str, inputs: list[int], outputs: list[int], options: Any, version: int = 1
    ) -> int:
        """Returns the first output."""
        if (kind, version) not in self._kinds:
            self._kinds.append((kind, version))
        options_name = "NONE" if options is None else type(options).__name__.removesuffix("T")
        self._operators.append(
            schema.OperatorT(
                opcodeIndex=self._kinds.index((kind, version)),
                inputs=inputs,
                outputs=outputs,
                builtinOptionsType=getattr(schema.BuiltinOptions, options_name),
                builtinOptions=options,
            )
        )
        return outputs[0]

    def like(self, name: str, x: int, features: int | None = None) -> int:
        *leading, own = self.shape(x)
        return self.tensor(name, [*leading, features or own])

    def reshape(self, name: str, x: int, shape: list[int]) -> int:
        inputs = [x, self.constant(f"{name}/shape", torch.tensor(shape))]
        options = schema.ReshapeOptionsT(shape)
        return self.operator("RESHAPE", inputs, [self.tensor(name, shape)], options)

    def serialise(self, input: int, output: int) -> bytes:
        graph = schema.SubGraphT(
            name="main",
            tensors=self._tensors,
            inputs=[input],
            outputs=[output],
            operators=self._operators,
        )
        model = schema.ModelT(
            version=_SCHEMA_VERSION,
            description="torch_ext",
            operatorCodes=[_operator_code(*entry) for entry in self._kinds],
            subgraphs=[graph],
            buffers=self._buffers,
        )
        return pack(model)


def buffer_of(value: Tensor) -> Any:
    return schema.BufferT(data=value.contiguous().numpy().ravel().view("u1"))


def pack(model: Any) -> bytes:
    model.buffers = [
        each if each.data is None else _AlignedBuffer(each.data) for each in model.buffers
    ]
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    return bytes(builder.Output())


def _operator_code(kind: str, version: int) -> Any:
    code = getattr(schema.BuiltinOperator, kind)
    old_code = min(code, schema.BuiltinOperator.PLACEHOLDER_FOR_GREATER_OP_CODES)
    return schema.OperatorCodeT(builtinCode=code, deprecatedBuiltinCode=old_code, version=version)
