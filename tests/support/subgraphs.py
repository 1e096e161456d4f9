"""Writes TFLite models with loops, branches and variables."""

from support.tflite_models import Operator, Subgraph, Tensor, const, model


class Body:
    """Writes a subgraph. Its inputs are the tensors that it is made with."""

    def __init__(self, *inputs):
        self.inputs, self.operators = list(inputs), []

    def ops(self, name, inputs, outputs, kind=None, /, **options):
        self.operators.append(Operator(name, list(inputs), list(outputs), kind, options))
        return outputs

    def op(self, name, inputs, dtype=None, shape=None, kind=None, **options):
        output = Tensor(dtype or inputs[0].dtype, inputs[0].shape if shape is None else shape)
        return self.ops(name, inputs, [output], kind, **options)[0]

    def concat(self, *parts, shape=None):
        return self.op("CONCATENATION", parts, shape=shape, kind="Concatenation", axis=0)

    def loop(self, operands, cond=1, body=2):
        indices = {"cond_subgraph_index": cond, "body_subgraph_index": body}
        return self.ops("WHILE", operands, copies(operands), "While", **indices)

    def branch(self, condition, operands, results, then=1, otherwise=2):
        indices = {"then_subgraph_index": then, "else_subgraph_index": otherwise}
        return self.ops("IF", [condition, *operands], results, "If", **indices)

    def handle(self, name="total"):
        return self.ops("VAR_HANDLE", [], [Tensor("resource")], "VarHandle", shared_name=name)[0]

    def add_to_variable(self, x):
        handle = self.handle()
        total = self.op("ADD", [self.op("READ_VARIABLE", [handle], x.dtype, x.shape), x])
        self.ops("ASSIGN_VARIABLE", [handle, total], [])
        return total

    def giving(self, *outputs):
        return Subgraph(self.operators, self.inputs, list(outputs))


def copies(tensors):
    return [Tensor(tensor.dtype, tensor.shape) for tensor in tensors]


def file_of(main, *subgraphs, **options):
    return model(main.operators, main.inputs, main.outputs, subgraphs, **options)


def int32(*numbers):
    return const(numbers, "int32")


def counted_loop(main, count, operands, step):
    """The subgraphs of a loop, and its results. `step(body, index, *operands)` gives the next."""
    carried = [const(0, "int32"), count, *operands]
    test, body = Body(*copies(carried)), Body(*copies(carried))
    index, limit, *values = body.inputs
    following = body.op("ADD", [index, const(1, "int32")])
    subgraphs = (
        test.giving(test.op("LESS", test.inputs[:2], "bool")),
        body.giving(following, limit, *step(body, index, *values)),
    )
    return subgraphs, main.loop(carried)[2:]


def starting_at(value):
    init = Body()
    init.ops("ASSIGN_VARIABLE", [init.handle(), value], [])
    return init.giving()
