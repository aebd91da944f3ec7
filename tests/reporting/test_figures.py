import io
import re
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from kuaisim.algorithms.registry import ALGORITHMS
from kuaisim.policies.registry import BASELINE_NAMES
from kuaisim.reporting.curves import Curve, band_edges, band_note
from kuaisim.reporting.figures import Panel, render
from kuaisim.reporting.styles import row_styles

SVG = "{http://www.w3.org/2000/svg}"
LEARNER = Curve("ddpg", "ddpg", [0, 1000], [1, 3], True, 2, ([0.5, 2], [1.5, 4]))


def panel(*curves, title="board"):
    return Panel(title, "session/total_reward", curves or [LEARNER])


def level(name, value=2):
    return Curve(name, name, [0, 1000], [value] * 2, learns=False)


def texts(svg):
    return [it.text for it in ElementTree.fromstring(svg).iter(f"{SVG}text")]


def test_the_standard_error_and_the_range():
    values = np.array([[1.0, 3], [2, 8]])
    assert np.array(band_edges(values, "se")) == pytest.approx(np.array([[1, 2], [3, 8]]))
    values = np.array([[1.0, 2, 6]])
    error = scipy.stats.sem(values[0])
    assert np.ravel(band_edges(values, "se")) == pytest.approx([3 - error, 3 + error])
    assert band_edges(values, "range") == ([1], [6])


@pytest.mark.parametrize("seeds", [2, 3, 5, 10])
def test_the_bootstrap_band_covers_the_true_curve_with_few_seeds(seeds):
    values = np.random.default_rng(1).normal(size=(600, seeds))
    low, high = np.array(band_edges(values, "bootstrap"))
    assert 0.92 < np.mean((low < 0) & (high > 0)) < 0.98


def test_the_bootstrap_agrees_with_scipys_over_many_seeds_and_repeats():
    values = np.random.default_rng(1).exponential(size=(1, 100))
    expected = scipy.stats.bootstrap(values, np.mean, method="percentile", rng=2)
    edges = band_edges(values, "bootstrap")
    assert np.ravel(edges) == pytest.approx(expected.confidence_interval, rel=0.02)
    assert edges == band_edges(values, "bootstrap")
    assert band_edges(np.ones((1, 3)), "bootstrap") == ([1], [1])


def test_the_note_counts_only_the_learners_seeds():
    single = Curve("a2c", "a2c", [0], [1], True)
    assert band_note([LEARNER, level("random")], "range") == (
        "Mean of 2 seeds. Bands: minimum to maximum."
    )
    assert band_note([LEARNER, single], "se").startswith("Mean of 1 to 2 seeds.")
    assert band_note([single], "se") == "One seed, so there are no bands."


def test_a_pdf_is_a_column_wide_with_truetype_fonts_whatever_the_users_settings():
    with matplotlib.rc_context({"text.usetex": True, "savefig.bbox": "tight", "pdf.fonttype": 3}):
        pdf = render([panel()], "note", "pdf")
        assert matplotlib.rcParams["pdf.fonttype"] == 3
    assert re.search(rb"/MediaBox \[ 0 0 (\S+)", pdf)[1] == b"234"
    assert (b"/FontFile2" in pdf, b"/Type3" in pdf) == (True, False)
    assert pdf == render([panel()], "note", "pdf")


def test_labels_stay_text():
    names = [r"$\bad$ and $5", "_hidden", "<b>é & co</b>"]
    panels = [panel(*map(level, names), title="$a^b$"), panel()]
    assert {*names, "$a^b$", "the note"} <= {*texts(render(panels, "the note", "svg"))}


def test_every_baseline_differs_without_colour():
    svg = render([panel(*(level(f"b{it}", it) for it in range(14)))], "", "svg").decode()
    styles = set(re.findall(r"stroke-dasharray: ([\d.,]+);.*?stroke: #(\w\w)\2\2", svg))
    assert len(styles) == 14


@pytest.mark.parametrize(
    ("boards", "width", "pixels"), [(3, None, 975), (5, None, 2025), (1, 2, 600)]
)
def test_nothing_is_cut_off_at_the_edges(boards, width, pixels):
    curves = [LEARNER, level("a long label " * 6), *(level(f"baseline {it}") for it in range(9))]
    panels = [panel(*curves, title="a long title " * 6)] * boards
    note = band_note(curves, "bootstrap")
    image = np.array(Image.open(io.BytesIO(render(panels, note, "png", width))).convert("L"))
    assert image.shape[1] == pixels
    assert min(image[[0, -1]].min(), image[:, [0, -1]].min()) == 255


@given(st.dictionaries(st.sampled_from([*ALGORITHMS, *BASELINE_NAMES]) | st.text(), st.booleans()))
def test_a_rows_colour_is_its_own_and_the_rows_of_a_figure_differ(learns):
    styles = row_styles(learns)
    for label, style in styles.items():
        assert style.colour == row_styles({label: learns[label]})[label].colour
        is_grey = len(set(bytes.fromhex(style.colour[1:]))) == 1
        assert is_grey == bool(style.dashes) == (not learns[label])
    markers = [styles[label].marker for label in learns if learns[label]]
    assert len(set(markers)) == min(len(markers), 13)
    levels = [(style.colour, style.dashes) for style in styles.values() if style.dashes]
    assert len(set(levels)) == len(levels)


def test_no_two_built_in_learners_have_colours_that_are_alike():
    styles = row_styles(dict.fromkeys(ALGORITHMS, True))
    assert [label for label, style in styles.items() if style.is_hollow] == []
