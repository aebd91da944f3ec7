"""The reward function, called as TRL and verl call it. test_examples.py runs the real TRL."""

import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import kuaisim
from kuaisim.core.errors import ResultWarning

pytestmark = pytest.mark.filterwarnings("ignore::kuaisim.core.errors.ResultWarning")


@pytest.fixture(scope="module")
def ids(simulator):
    return kuaisim.semantic_ids(simulator)


def test_valid_completions_get_the_simulators_reward_in_both_forms(simulator, ids):
    arguments = {"weights": {"is_click": 1, "is_hate": -3}, "pessimism": 1, "history": "none"}
    users, slates = simulator.user_ids[:8], simulator.item_ids[:24].reshape(8, 3)
    expected = pytest.approx(simulator.reward(users, slates, **arguments), abs=1e-6)
    built = kuaisim.reward_function(simulator, ids.table, slate_size=3, **arguments)
    reward, texts = pickle.loads(pickle.dumps(built)), list(map(ids.text, slates))
    chats = [[{"role": "assistant", "content": text}] for text in texts]
    for completions in (texts, chats):
        columns = {"user_id": users.tolist(), "completion_ids": [[]] * 8, "trainer_state": None}
        assert reward(prompts=[""] * 8, completions=completions, **columns) == expected

    codes = torch.tensor(ids.table[["a", "b", "c"]].to_numpy()[:24]).view(8, 3, 3)
    tokens = [text.replace("><", "> <").split() for text in texts]
    for completions in (texts, tokens, codes, codes.flatten(1), codes.numpy(), codes.tolist()):
        assert reward(completions, users) == expected

    compute_score = pickle.loads(pickle.dumps(built.compute_score))

    def as_verl(user, text):
        extra = {"user_id": user, "history": np.array([]), "num_turns": None}
        return compute_score(
            data_source="log", solution_str=text, ground_truth="", extra_info=extra, other=1
        )["score"]

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(as_verl, users, texts)) == expected


def test_each_bad_slot_gets_the_penalty_and_is_counted(simulator, ids):
    user, (first, second, seen) = simulator.user_ids[0], simulator.item_ids[:3]
    alone, both = (
        simulator.reward([user], [slate], [[]])[0] for slate in ([first], [first, second])
    )
    cases = {
        "<a_0>" + ids.text([first]): (alone - 0.5) / 2,
        ids.text([first]): (alone - 0.5) / 2,
        ids.text([first, first]): (alone - 0.5) / 2,
        ids.text([seen, first]): (alone - 0.5) / 2,
        ids.text([seen, seen]): -0.5,
        "": -0.5,
        ids.text([first, second, seen]): both,
        f"<think>{ids.text([seen])}</think>{ids.text([first, second])}": both,
    }
    history = [seen, *simulator.item_ids[3:90]]
    reward, logged = kuaisim.reward_function(simulator, ids, slate_size=2, penalty=0.5), {}
    columns = {"user_id": [user] * 8, "history": [history] * 8, "log_metric": logged.__setitem__}
    assert reward(list(cases), **columns) == pytest.approx(list(cases.values()))
    assert reward.counts == {"slots": 16, "invalid": 4, "repeated": 2, "seen": 2}
    assert logged == {"kuaisim/invalid": 0.25, "kuaisim/repeated": 0.125, "kuaisim/seen": 0.125}
    extra = {"user_id": user, "history": [seen]}
    result = reward.compute_score("log", ids.text([seen]), None, extra)
    assert result == {"score": -0.5, "invalid": 0.5, "repeated": 0, "seen": 0.5}
    allowing = kuaisim.reward_function(simulator, ids, slate_size=2, repeats="allowed")
    result = allowing.compute_score("log", ids.text([seen, seen]), None, extra)
    assert (result["repeated"], result["seen"]) == (0.5, 0)


@pytest.mark.parametrize(
    ("weights", "penalty"), [(None, 1), ({"is_like": 1, "is_click": -20, "long_view": -10}, 30)]
)
def test_by_default_an_invalid_id_is_worse_than_any_item(simulator, ids, weights, penalty):
    reward = kuaisim.reward_function(simulator, ids, weights=weights, pessimism=2, history="none")
    texts = ["", *(ids.text([item]) for item in simulator.item_ids)]
    invalid, *valid = reward(texts, user_id=[simulator.user_ids[0]] * len(texts))
    assert -penalty == invalid < min(valid)


@pytest.mark.parametrize("name", ["histories", "History", "hsitory", "hist", "history_item_id"])
def test_a_misnamed_history_is_refused(simulator, ids, name):
    reward, user = kuaisim.reward_function(simulator, ids), simulator.user_ids[0]
    with pytest.raises(kuaisim.InputError, match=f"{name} would be ignored"):
        reward([""], [user], **{name: [[]]})
    with pytest.raises(kuaisim.InputError, match=f"{name} would be ignored"):
        reward.compute_score("log", "", "", {"user_id": user, name: []})
    assert reward([""], [user], story=[""]) == reward([""], [user], [[]], history_titles=[""])


def test_mistakes_are_named(simulator, truth, ids):
    reward = kuaisim.reward_function(simulator, ids)
    with pytest.raises(kuaisim.InputError, match="a column user_id"):
        reward([""], user=[1])
    with pytest.raises(kuaisim.InputError, match="a list of `completions`"):
        reward(completion=[""], user_id=[1])
    with pytest.raises(kuaisim.InputError, match="3 integer codes"):
        reward(simulator.user_ids[:1], [""])
    with pytest.raises(kuaisim.InputError, match="extra_info has no user_id"):
        reward.compute_score("log", "", "", None)
    with pytest.warns(ResultWarning, match="removes special tokens"):
        reward([""], user_id=simulator.user_ids[:1])
    with pytest.raises(kuaisim.InputError, match="pessimism"):
        kuaisim.reward_function(truth, ids, pessimism=1)
    with pytest.raises(kuaisim.InputError, match="penalty"):
        kuaisim.reward_function(simulator, ids, penalty=-1)


def test_another_process_can_use_it_without_either_library(simulator, ids):
    reward = kuaisim.reward_function(simulator, ids)
    given = "log", ids.text(simulator.item_ids[:1]), None, {"user_id": simulator.user_ids[0]}
    code = (
        "import pickle, sys; function, given = pickle.load(sys.stdin.buffer)\n"
        "print(function(*given)['score'], *{'trl', 'verl', 'transformers', 'ray'} & {*sys.modules})"
    )
    sent = pickle.dumps((reward.compute_score, given))
    printed = subprocess.check_output([sys.executable, "-c", code], input=sent)
    assert float(printed) == pytest.approx(reward.compute_score(*given)["score"])
