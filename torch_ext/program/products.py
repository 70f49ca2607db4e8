"""Rearranges a step program around its products, where most of its time goes."""

from collections import defaultdict
from dataclasses import replace

from torch_ext.program import graph
from torch_ext.program.graph import ROW, Loops, Node, Use


def rearranged(nodes: list[Node]) -> list[Node]:
    roots = [
        node
        for node in nodes
        if node.op in graph.SINKS or not node.operands and node.op != "numbers"
    ]
    _split_gradients(nodes)
    _add_in_place(graph.in_order(roots))
    return graph.in_order(roots)


def _users(nodes: list[Node]) -> dict[Node, list[Node]]:
    """A user is listed once for each of its operands."""
    users = defaultdict(list)
    for node in nodes:
        for use in node.operands:
            users[use.node].append(node)
    return users


def _end(user: Node, use: Use) -> int:
    if user.op == "concat":
        return use.node.width
    return use.offset + 1 + sum((n - 1) * s for n, s in zip(user.loops, use.strides, strict=True))


def _split_gradients(nodes: list[Node]) -> None:
    """Of the gradient of cat([x, h]), the loop waits for h's part alone; x's may be unwanted."""
    feeds_state = set(graph.in_order([node for node in nodes if node.op == "d_state"]))
    for product, users in _users(nodes).items():
        if product.op != "product" or not product.backward or product.loops[0] > 1:
            continue
        reads = [(use, user) for user in users for use in user.operands if use.node is product]
        parts: list[tuple[int, int, bool]] = []
        for begin, end, feeds in sorted(
            (u.offset, _end(user, u), user in feeds_state) for u, user in reads
        ):
            if parts and (begin < parts[-1][1] or (begin, feeds) == parts[-1][1:]):
                last = parts.pop()
                begin, end, feeds = last[0], max(last[1], end), last[2] or feeds
            parts.append((begin, end, feeds))
        x, matrix, zero = product.operands
        for begin, end, _ in parts if parts[0][:2] != (0, product.width) else ():
            columns = matrix._replace(offset=matrix.offset + begin * matrix.strides[2])
            part = replace(
                product, loops=(1, product.loops[1], end - begin), operands=(x, columns, zero)
            )
            for user in users:
                user.operands = tuple(
                    use._replace(node=part, offset=use.offset - begin)
                    if use.node is product and begin <= use.offset < end
                    else use
                    for use in user.operands
                )


def _is_whole(use: Use, loops: Loops) -> bool:
    outer, _, inner = loops
    steps = (outer == 1 or use.strides[0] == inner) and (inner == 1 or use.strides[2] == 1)
    return steps and use.node.width == outer * inner and not use.detached


def _add_in_place(nodes: list[Node]) -> None:
    """Orders a sum so that each product adds onto the terms that are known sooner than it is."""
    users = _users(nodes)
    absorbed: set[Node] = set()

    def is_sum(node: Node) -> bool:
        return node.op == "add" and node.scope == ROW and node.loops[1] == 1

    def terms(node: Node, inner_sums: list[Node]) -> list[tuple[Use, Loops]]:
        found, waiting = [], [(use, node.loops) for use in node.operands]
        while waiting:
            use, loops = waiting.pop(0)
            own = use.node
            if (
                is_sum(own)
                and len(users[own]) == 1
                and _is_whole(use, loops)
                and own.backward == node.backward
            ):
                inner_sums.append(own)
                waiting += [(each, own.loops) for each in own.operands]
            else:
                found.append((use, loops))
        return found

    def is_free_product(use: Use, loops: Loops) -> bool:
        own = use.node
        return (
            own.op == "product"
            and own not in absorbed
            and len(users[own]) == 1
            and _is_whole(use, loops)
        )

    for node in reversed(nodes):
        if not is_sum(node) or node in absorbed:
            continue
        inner_sums: list[Node] = []
        found = terms(node, inner_sums)
        products = [
            use.node
            for use, loops in found
            if is_free_product(use, loops) and use.node.backward == node.backward
        ]
        if not products:
            continue
        shape = (products[0].loops[0], 1, products[0].loops[2])
        if all(loops in (shape, (1, 1, node.width)) for _, loops in found):
            uses = [_in_shape(use, loops, shape) for use, loops in found]
            _chain(node, uses, {each for each in products if each.loops[2] == shape[2]}, shape)
            absorbed.update(inner_sums)


def _in_shape(use: Use, loops: Loops, shape: Loops) -> Use:
    return (
        use
        if loops == shape
        else use._replace(strides=(use.strides[2] * shape[2], 0, use.strides[2]))
    )


def _chain(node: Node, terms: list[Use], products: set[Node], shape: Loops) -> None:
    def readiness(use: Use) -> tuple[bool, ...]:
        own = use.node
        return own.scope == ROW, own.late and own.backward == node.backward, own in products

    total: Use | None = None
    for term in sorted(terms, key=readiness):
        if total is None:
            total = term
            continue
        if term.node in products:
            step = replace(term.node, operands=(*term.node.operands[:2], total), serial=node.serial)
        else:
            step = replace(node, loops=shape, operands=(total, term))
        total = Use(step, 0, (shape[2], 0, 1))
    node.op, node.loops, node.operands, node.source = (
        step.op,
        step.loops,
        step.operands,
        step.source,
    )
