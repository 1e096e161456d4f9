"""Random nests of loops and branches."""

from nnkiln.core import control
from support.random_layers import RandomLayers

SHAPE = (1, 4, 4, 5)


class RandomControl(RandomLayers):
    """All values have one shape, so that any may be carried in the place of any other."""

    def block(self, builder, values, depth, results):
        outer, self.b = self.b, builder
        values = list(values)
        for _ in range(self.between(0, 3)):
            values += self.statement(values, depth)
        self.b = outer
        return [self.pick(values[-4:]) for _ in range(results)]

    def statement(self, values, depth):
        b, x, y, count = self.b, self.pick(values[-3:]), self.pick(values), self.between(1, 3)

        def body(inner, *carried):
            return self.block(inner, [*values, *carried[1:]], depth - 1, count)

        def corner(value, size):
            return b.op("slice", value, start=(0, 0, 0, 0), size=size)

        def start():
            return b.op("bitwise_and", b.reshape(corner(y, (1, 1, 1, 4)), (4,)), 3)

        ways = [
            lambda: [b.op("add", x, y)],
            lambda: [b.transpose(x, (0, 2, 1, 3))],
            lambda: [self.depthwise(x, same=True)],
            lambda: [b.op("dynamic_update_slice", x, corner(y, (1, 2, 1, 5)), start())],
        ]
        nested = [
            lambda: control.for_loop(
                b, self.between(2, 3), [self.pick(values) for _ in range(count)], body
            ),
            lambda: control.branch(b, b.op("greater", corner(x, (1, 1, 1, 1)), 0), body, body),
        ]
        return self.pick(ways + nested * 3 if depth else ways)()
