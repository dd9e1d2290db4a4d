"""One HTML page that draws a graph as blocks: each partition, and each run of CPU nodes between them."""

import collections
import contextlib
import graphlib
from dataclasses import dataclass, field
from html import escape
from pathlib import Path
from string import Template

from .report import Node, Placement

_WIDTH, _HEIGHT, _PITCH, _GUTTER, _MARGIN = 340, 56, 88, 90, 60
_BEND, _LINE = 50, 44


@dataclass(eq=False)
class Block:
    on_mlx: bool
    nodes: list[Node]
    # How many tensors it reads from each other block.
    sources: collections.Counter["Block"] = field(default_factory=collections.Counter)

    @property
    def title(self) -> str:
        count = len(self.nodes)
        return f"{'MLX' if self.on_mlx else 'CPU provider'}: {count} node{'s' * (count != 1)}"

    @property
    def kind(self) -> str:
        return "mlx" if self.on_mlx else "cpu"

    def ops(self) -> str:
        return ", ".join(
            f"{count} {op}" for op, count in collections.Counter(it.op for it in self.nodes).most_common()
        )


def _link(blocks: list[Block]) -> None:
    makers = {value: block for block in blocks for node in block.nodes for value in node.outputs}
    for block in blocks:
        read = {value for node in block.nodes for value in node.inputs}
        own = {value for node in block.nodes for value in node.outputs}
        block.sources = collections.Counter(makers[value] for value in read - own if value in makers)


def _in_order(placement: Placement) -> list[Block]:
    """CPU nodes with as many crossings before them make one block."""
    units = [Block(True, it) for it in placement.partitions] + [
        Block(False, [it]) for it in placement.declined
    ]
    _link(units)
    crossings = dict.fromkeys(units, 0)
    # Bodies can reuse names, which may look like a cycle.
    with contextlib.suppress(graphlib.CycleError):
        for unit in graphlib.TopologicalSorter({it: it.sources for it in units}).static_order():
            crossings[unit] = max(
                (crossings[it] + (it.on_mlx or unit.on_mlx) for it in unit.sources), default=0
            )
    blocks: list[Block] = []
    ordered = sorted(units, key=lambda it: (crossings[it], it.on_mlx))
    for before, unit in zip([None, *ordered], ordered):
        if before and not (before.on_mlx or unit.on_mlx) and crossings[before] == crossings[unit]:
            blocks[-1].nodes += unit.nodes
        else:
            blocks.append(Block(unit.on_mlx, list(unit.nodes)))
    _link(blocks)
    return blocks


def _left_edge(block: Block) -> int:
    return _MARGIN + (0 if block.on_mlx else _WIDTH + _GUTTER)


def _arrow(source: Block, target: Block, tops: dict[Block, int]) -> str:
    """It runs through the gutter between the columns, or round the outside within one."""
    crosses = source.on_mlx != target.on_mlx

    def end(block: Block, share_of_height: float) -> tuple[str, str]:
        at_right, y = block.on_mlx == crosses, tops[block] + _HEIGHT * share_of_height
        x = _left_edge(block) + _WIDTH * at_right
        return f"{x},{y}", f"{x + (_BEND if at_right else -_BEND)},{y}"

    (start, leaving), (finish, arriving) = end(source, 0.7), end(target, 0.3)
    title = f"<title>{target.sources[source]} tensors</title>"
    return f'<path class="arrow" d="M{start} C{leaving} {arriving} {finish}">{title}</path>'


def _box(index: int, block: Block, y: int) -> str:
    x, ops = _left_edge(block), block.ops()
    ops = ops if len(ops) <= _LINE else ops[: _LINE - 1] + "…"
    return f"""<a href="#nodes{index}" class="{block.kind}">
        <rect x="{x}" y="{y}" width="{_WIDTH}" height="{_HEIGHT}" rx="8"/>
        <text class="title" x="{x + 12}" y="{y + 23}">{index + 1}. {block.title}</text>
        <text x="{x + 12}" y="{y + 43}">{escape(ops)}</text></a>"""


def _drawing(blocks: list[Block]) -> str:
    tops = {block: 8 + row * _PITCH for row, block in enumerate(blocks)}
    arrows = [_arrow(source, block, tops) for block in blocks for source in block.sources]
    return "\n".join([*arrows, *(_box(index, it, tops[it]) for index, it in enumerate(blocks))])


def _listing(index: int, block: Block) -> str:
    rows = "".join(f"<tr><td>{escape(it.label)}</td><td>{escape(it.reason)}</td></tr>" for it in block.nodes)
    heading = f"<summary>{index + 1}. {block.title}</summary>"
    body = f'<div id="nodes{index}"><p>{escape(block.ops())}</p><table>{rows}</table></div>'
    return f'<details class="{block.kind}"{" open" * (not block.on_mlx)}>{heading}{body}</details>'


def page(model: str, device: str, placement: Placement) -> str:
    blocks = _in_order(placement)
    return Template(Path(__file__).with_name("picture.html").read_text(encoding="utf-8")).substitute(
        model=escape(model),
        summary=escape(f"{placement.summary()}; device: {device}"),
        width=2 * (_MARGIN + _WIDTH) + _GUTTER,
        height=len(blocks) * _PITCH,
        drawing=_drawing(blocks),
        listings="\n".join(_listing(*it) for it in enumerate(blocks)),
    )
