"""Builds and runs TFLite models. Importing this skips a test without the extra."""

import pytest
import torch

schema = pytest.importorskip("ai_edge_litert.schema_py_generated")
flatbuffers = pytest.importorskip("flatbuffers")
Interpreter = pytest.importorskip("ai_edge_litert.interpreter").Interpreter


def interpreter_for(path, **options):
    interpreter = Interpreter(model_content=path.read_bytes(), num_threads=1, **options)
    interpreter.allocate_tensors()
    return interpreter


def plain_kernels():
    """The options for an interpreter without XNNPACK, which needs each output's shape declared."""
    resolvers = pytest.importorskip("ai_edge_litert.interpreter").OpResolverType
    return {"experimental_op_resolver_type": resolvers.BUILTIN_WITHOUT_DEFAULT_DELEGATES}


def invoke(interpreter, x):
    """The outputs, joined along their features."""
    interpreter.set_tensor(interpreter.get_input_details()[0]["index"], x.numpy())
    interpreter.invoke()
    outputs = [interpreter.get_tensor(each["index"]) for each in interpreter.get_output_details()]
    return torch.cat([torch.from_numpy(output) for output in outputs], -1)


def read_model(path):
    return schema.ModelT.InitFromPackedBuf(path.read_bytes(), 0)


def write_model(model, path):
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    path.write_bytes(builder.Output())
    return path


def operator_kinds(model):
    names = {code: name for name, code in vars(schema.BuiltinOperator).items()}
    codes = [model.operatorCodes[op.opcodeIndex] for op in model.subgraphs[0].operators]
    return [names[max(code.builtinCode, code.deprecatedBuiltinCode)] for code in codes]


def run_stack(layers, x):
    with torch.no_grad():
        for layer in layers:
            if isinstance(layer, (torch.nn.BatchNorm1d, torch.nn.PReLU)):
                x = layer(x.flatten(0, -2)).reshape(x.shape)
            else:
                x = y[0] if isinstance(y := layer(x), tuple) else y
    return x


def litert(path, calls):
    interpreter = interpreter_for(path)
    return torch.stack([invoke(interpreter, x) for x in calls])


def grid_of(path, end):
    """The scale, zero point and dtype of the first of the "inputs" or "outputs"."""
    (graph, *_) = read_model(path).subgraphs
    tensor = graph.tensors[getattr(graph, end)[0]]
    if tensor.type == schema.TensorType.FLOAT32:
        return None
    dtype = {"INT8": torch.int8, "INT16": torch.int16, "INT32": torch.int32}
    (name,) = (name for name in dtype if getattr(schema.TensorType, name) == tensor.type)
    return tensor.quantization.scale.item(), tensor.quantization.zeroPoint.item(), dtype[name]


def quantised(path, x):
    if (grid := grid_of(path, "inputs")) is None:
        return x
    scale, zero, dtype = grid
    return (
        ((x / scale).round() + zero).clamp(torch.iinfo(dtype).min, torch.iinfo(dtype).max).to(dtype)
    )


def in_real_numbers(runtime, path, calls):
    outputs, grid = runtime(path, quantised(path, calls)), grid_of(path, "outputs")
    return outputs if grid is None else (outputs.float() - grid[1]) * grid[0]


class Builder:
    """Writes models by hand, so that the reader is not only checked against our own writer."""

    def __init__(self):
        self.graph = schema.SubGraphT(tensors=[], operators=[])
        self.model = schema.ModelT(3, [], [self.graph], buffers=[schema.BufferT()])

    def tensor(self, shape, kind="FLOAT32", **fields):
        kind = getattr(schema.TensorType, kind)
        self.graph.tensors.append(schema.TensorT(list(shape), kind, **fields))
        return len(self.graph.tensors) - 1

    def constant(self, value, scale=None, zero=None):
        self.model.buffers.append(schema.BufferT(value.numpy().ravel().view("u1")))
        quantization = scale and schema.QuantizationParametersT(scale=scale, zeroPoint=zero)
        kind = str(value.dtype).removeprefix("torch.").upper()
        buffer = len(self.model.buffers) - 1
        return self.tensor(value.shape, kind, buffer=buffer, quantization=quantization)

    def operator(self, kind, inputs, outputs, options=None):
        code = getattr(schema.BuiltinOperator, kind)
        self.model.operatorCodes.append(
            schema.OperatorCodeT(min(code, 127), None, 2 if kind == "BROADCAST_TO" else 1, code)
        )
        options_type = getattr(schema.BuiltinOptions, type(options).__name__[:-1], 0)
        index = len(self.model.operatorCodes) - 1
        self.graph.operators.append(schema.OperatorT(index, inputs, outputs, options_type, options))
        self.graph.inputs, self.graph.outputs = inputs[:1], outputs

    def save(self, folder):
        return write_model(self.model, folder / "model.tflite")
