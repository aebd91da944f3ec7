"""What a log rules out, such as a purchase without a click, never happens in its simulator."""

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import kuaisim
from kuaisim.data.behaviours import pack, unpack
from kuaisim.simulator.models.link import Exclusion, JointBehaviours, find_exclusions
from kuaisim.simulator.models.registry import FITTED
from tests.helpers import generator, random_slates

pytestmark = pytest.mark.filterwarnings("ignore::kuaisim.core.errors.ResultWarning")
NAMES = ["share", "click", "purchase", "skip", "long", "like", "returned", "saved"]


def funnel_log(rows=12_000):
    """`share` comes before the click that it needs, and `saved` needs the seventh behaviour."""
    rng = np.random.default_rng(0)
    items = rng.integers(80, size=rows)
    log = pd.DataFrame({"user_id": rng.integers(120, size=rows), "item_id": items})
    log["timestamp"] = 1.7e9 + rng.integers(10 * 86_400, size=rows)
    log["click"] = rng.random(rows) < 0.1 + items / 160
    for name, rate in {"share": 0.1, "purchase": 0.2, "long": 0.5, "returned": 0.3}.items():
        log[name] = log["click"] & (rng.random(rows) < rate)
    log["skip"] = ~log["click"] & (rng.random(rows) < 0.3)
    log["like"] = rng.random(rows) < 0.2
    log["saved"] = log["returned"] & (rng.random(rows) < 0.5)
    log["revenue"] = log["purchase"] * (1 + 9 * log["like"]) * rng.gamma(4, 0.25, rows)
    # A click explains almost none of this amount's variance, once `long` is known.
    log["seconds"] = log["click"] * (1 + 200 * log["long"]) * rng.gamma(4, 0.25, rows)
    return log


def fitted(model):
    description = {"behaviours": NAMES, "primary": "click", "negative": ["skip", "returned"]}
    amounts = {"revenue": "revenue", "seconds": "seconds"}
    settings = {"epochs": 1} | ({"rounds": 2} if model == "virtual_taobao" else {})
    return kuaisim.fit(funnel_log(), **description, amounts=amounts, model=model, settings=settings)


@pytest.fixture(scope="module")
def funnel():
    return fitted("recurrent")


def responses(simulator, **settings):
    env = kuaisim.make("listwise", simulator, users=4096, repeats="allowed", rho=0, **settings)
    env.draws_amounts = True
    env.reset()
    step = env.step(random_slates(env, generator()))
    values = torch.cat([step.feedback, step.amounts], 2).flatten(0, 1).numpy()
    return pd.DataFrame(values, columns=[*simulator.behaviours, *simulator.amounts])


def broken_rules(table):
    has = table > 0
    needs = dict.fromkeys(("share", "purchase", "long", "returned", "seconds"), "click")
    needs |= {"saved": "returned", "revenue": "purchase"}
    broken = {name: (has[name] & ~has[other]).sum() for name, other in needs.items()}
    broken["skip"] = (has["skip"] & has["click"]).sum()
    return {name: count for name, count in broken.items() if count}


@pytest.mark.parametrize("share", [0, 1, 2])
def test_no_response_breaks_a_rule_of_the_log(funnel, share):
    table = responses(funnel, selection_correction=share)
    assert broken_rules(table) == {}
    assert ((table["like"] > 0) & (table["click"] == 0)).any()


@pytest.mark.learning
@pytest.mark.parametrize("model", sorted(FITTED.keys() - {"recurrent"}))
def test_every_response_model_keeps_the_rules(model):
    assert broken_rules(responses(fitted(model))) == {}


def test_the_rates_are_those_of_the_log(funnel):
    simulated = responses(funnel, selection_correction=0).mean()
    assert simulated.to_dict() == pytest.approx(
        funnel_log()[simulated.index].mean().to_dict(), 0.15
    )


def test_a_stored_simulator_keeps_the_rules(funnel, tmp_path):
    funnel.save(tmp_path)
    assert responses(kuaisim.load_simulator(tmp_path)).equals(responses(funnel))


def test_nothing_is_expected_of_an_item_that_is_never_clicked(funnel):
    users, click = torch.arange(funnel.catalogue.n_users), funnel.behaviours.index("click")
    shifts = torch.zeros(len(users), funnel.n_items, len(NAMES))
    shifts[..., [click, funnel.behaviours.index("share")]] = -40
    expected = funnel.responses(1, None).probabilities(
        funnel.start_states, users, None, len(NAMES), shifts
    )
    needing = [funnel.behaviours.index(name) for name in ("purchase", "long", "returned", "saved")]
    assert expected[..., needing].max() < 1e-9
    no_context = torch.zeros(0, dtype=torch.int64)
    assert (
        funnel.amount_model.expected(torch.ones(2), users, None, expected, no_context).max() < 1e-6
    )


@pytest.mark.parametrize(
    ("rows", "rules"),
    [(8, []), (21, [Exclusion(0, False, 1, True)]), (200, [Exclusion(0, False, 1, True)])],
)
def test_a_handful_of_rows_makes_no_rule(rows, rules):
    feedback = torch.zeros(10_000, 2, dtype=torch.bool)
    feedback[:1000, 0] = feedback[:rows, 1] = True
    assert find_exclusions(feedback) == rules
    feedback[-1, 1] = True
    assert find_exclusions(feedback) == []


@given(st.integers(2, 10), st.dictionaries(st.integers(0, 1023), st.integers(1, 300), min_size=1))
def test_the_likelihood_the_marginals_and_the_draws_agree_under_any_rules(behaviours, counts):
    codes = torch.tensor([*counts]).repeat_interleave(torch.tensor([*counts.values()]))
    logged, randomness = unpack(codes, behaviours), generator(len(codes))
    link = JointBehaviours(behaviours).requires_grad_(False)
    for parameter in link.parameters():
        parameter.normal_(std=0.5, generator=randomness)
    link.rule_out(logged.bool())
    patterns = unpack(torch.arange(2**behaviours), behaviours)
    allowed = torch.ones(len(patterns), dtype=torch.bool)
    for earlier, earlier_occurs, later, later_occurs in link.exclusions:
        allowed &= (patterns[:, earlier] != earlier_occurs) | (patterns[:, later] != later_occurs)
    scores = torch.randn(behaviours, generator=randomness)
    joint = (-link.losses(scores.expand_as(patterns), patterns).sum(1)).exp()
    assert allowed[pack(logged)].all()
    assert joint[allowed].sum() == pytest.approx(1, abs=1e-4)
    for count in (behaviours - 1, behaviours):
        torch.testing.assert_close(link.marginals(scores[:count]), (joint @ patterns)[:count])
    noise = torch.rand(4000, behaviours, generator=randomness)
    drawn = link.draw(scores.expand_as(noise), noise)
    assert allowed[pack(drawn)].all()
    torch.testing.assert_close(drawn.mean(0), joint @ patterns, atol=0.04, rtol=0)
