"""How a leaderboard's rows are drawn, in every figure and page.

A row's colour depends on its label alone, so it is the same whichever other rows are drawn.
Learners have colours, and the rows that do not learn are grey and dashed. Markers and dashes are
chosen for each figure, so that its rows can be told apart where colours are alike, and in print.
"""

import colorsys
import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

from kuaisim.core.seeding import digest


class Marker(NamedTuple):
    matplotlib: str
    plotly: str
    glyph: str
    """The character in a page's legend."""


@dataclass(frozen=True)
class Style:
    colour: str
    marker: Marker
    dashes: tuple[float, ...] = ()
    """The lengths of the dashes and the gaps, in line widths. A solid line has none."""
    is_hollow: bool = False
    """Whether the marker is white inside, as it is if another row has nearly the same colour."""


_MARKERS = (
    Marker("o", "circle", "●"),
    Marker("s", "square", "■"),
    Marker("D", "diamond", "◆"),
    Marker("^", "triangle-up", "▲"),
    Marker("v", "triangle-down", "▼"),
    Marker("P", "cross", "✚"),
    Marker("*", "star", "★"),
    Marker("X", "x", "✖"),
    Marker("<", "triangle-left", "◀"),
    Marker(">", "triangle-right", "▶"),
    Marker("h", "hexagon", "⬢"),
    Marker("p", "pentagon", "⬟"),
    Marker("d", "diamond-tall", "⧫"),
)
_DASHES = (
    (5, 2),
    (1, 1.5),
    (6, 1.5, 1, 1.5),
    (2.5, 2.5),
    (11, 2),
    (4, 1.5, 1, 1.5, 1, 1.5),
    (1, 4),
)
# The first six are Okabe and Ito's, which readers with a colour deficiency can tell apart.
_LEARNERS = {
    "slot_ppo": "#0072b2", "ddpg": "#d55e00", "a2c": "#009e73", "grpo": "#cc79a7",
    "cf": "#e69f00", "slateq": "#56b4e9", "td3": "#8c564b", "ppo": "#7b52ab",
    "sasrec": "#9a9a00", "tiger": "#e0306a", "hac": "#00d0c0", "sac": "#274e13",
    "topk_reinforce": "#1a1a80", "gfn4rec": "#a01010", "listcvae": "#40c020", "prm": "#c020e0",
    "rlur": "#4060ff", "cem": "#ff8a70", "gfn4retention": "#801060", "bc": "#c8a878",
    "sqn": "#b0a0ff", "bcq": "#005860", "cql": "#d8d830",
}  # fmt: skip
_DARK, _LIGHT = "#1a1a1a", "#8c8c8c"
_REFERENCES = {
    "playlist": (_DARK, 0), "gap_rule": (_DARK, 0), "adaptive": (_DARK, 2), "planner": (_DARK, 4),
    "myopic_oracle": (_DARK, 5), "best_rate": (_DARK, 3), "click_only": (_DARK, 3),
    "best_fixed": (_DARK, 6), "ease": (_DARK, 1), "random": (_LIGHT, 1), "popular": (_LIGHT, 3),
    "uniform": (_LIGHT, 3), "myopic_adaptive": (_LIGHT, 2), "logging_policy": (_LIGHT, 5),
    "trending": (_LIGHT, 0),
}  # fmt: skip
"""Each baseline's grey, and its usual index in `_DASHES`."""
_ALIKE = 60
"""Colours that are nearer than this, with each channel from 0 to 255, are easily confused."""


def row_styles(learns: Mapping[str, bool]) -> dict[str, Style]:
    """Style the rows of one figure or page. `learns` says of each label whether its row learns."""
    styles: dict[str, Style] = {}
    # The built-in rows choose first, so that they keep their usual markers and dashes.
    for label in sorted(learns, key=lambda label: (label not in _LEARNERS | _REFERENCES, label)):
        choose = _learner_style if learns[label] else _reference_style
        styles[label] = choose(label, list(styles.values()))
    return styles


def _learner_style(label: str, taken: list[Style]) -> Style:
    if label in _LEARNERS:
        colour, usual = _LEARNERS[label], list(_LEARNERS).index(label)
    else:
        usual, hue = divmod(_number(label), 360)
        channels = colorsys.hls_to_rgb(hue / 360, (0.3, 0.42, 0.56)[usual % 3], 0.8)
        colour = "#" + bytes(round(255 * channel) for channel in channels).hex()
    alike = [style for style in taken if not style.dashes and _are_alike(style.colour, colour)]
    learners = [style for style in taken if not style.dashes]
    marker = _least_used_marker(usual, alike, learners)
    return Style(colour, marker, is_hollow=len(alike) % 2 == 1)


def _reference_style(label: str, taken: list[Style]) -> Style:
    usual = _number(label)
    grey, usual = _REFERENCES.get(label, ((_DARK, _LIGHT)[usual % 2], usual % len(_DASHES)))
    same_grey = [style for style in taken if style.colour == grey]
    patterns = (
        tuple(length * (1 + step // len(_DASHES)) for length in _nth_dashes(usual + step))
        for step in count()
    )
    used = {style.dashes for style in same_grey}
    dashes = next(pattern for pattern in patterns if pattern not in used)
    return Style(grey, _least_used_marker(usual, same_grey), dashes)


def _nth_dashes(index: int) -> tuple[float, ...]:
    return _DASHES[index % len(_DASHES)]


def _least_used_marker(usual: int, *groups: list[Style]) -> Marker:
    """Avoid the first group's markers above all, and then the next group's."""
    start = usual % len(_MARKERS)
    return min(
        _MARKERS[start:] + _MARKERS[:start],
        key=lambda marker: [sum(style.marker == marker for style in group) for group in groups],
    )


def _are_alike(first: str, second: str) -> bool:
    return math.dist(bytes.fromhex(first[1:]), bytes.fromhex(second[1:])) < _ALIKE


def _number(label: str) -> int:
    return int(digest(label)[:12], 16)
