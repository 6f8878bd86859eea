"""LiteRT's quantised softmax, as a function. It needs `pip install ai-edge-litert`.

softfuzz check examples/litert_softmax.py:softmax --dtype int8 --param scale=0.1
"""

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter


def tensor(like, scale, zero_point):
    grid = schema.QuantizationParametersT()
    grid.scale, grid.zeroPoint = [scale], [zero_point]
    made = schema.TensorT()
    made.type = getattr(schema.TensorType, like.dtype.name.upper())
    made.shape, made.quantization = list(like.shape), grid
    return made


def model_of_one_softmax(logits, probabilities):
    code, operator = schema.OperatorCodeT(), schema.OperatorT()
    code.builtinCode = code.deprecatedBuiltinCode = schema.BuiltinOperator.SOFTMAX
    operator.inputs, operator.outputs = [0], [1]
    operator.builtinOptionsType = schema.BuiltinOptions.SoftmaxOptions
    operator.builtinOptions = schema.SoftmaxOptionsT()
    operator.builtinOptions.beta = 1.0

    graph, model = schema.SubGraphT(), schema.ModelT()
    graph.tensors, graph.operators = [logits, probabilities], [operator]
    graph.inputs, graph.outputs = [0], [1]
    model.version, model.buffers = 3, [schema.BufferT()]
    model.operatorCodes, model.subgraphs = [code], [graph]
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def softmax(x, scale, zero_point, out_scale, out_zero_point):
    tensors = tensor(x, scale, zero_point), tensor(x, out_scale, out_zero_point)
    interpreter = Interpreter(model_content=model_of_one_softmax(*tensors))
    interpreter.allocate_tensors()
    interpreter.set_tensor(0, np.ascontiguousarray(x))
    interpreter.invoke()
    return interpreter.get_tensor(1)
