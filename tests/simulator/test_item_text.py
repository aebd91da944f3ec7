"""`item_text` is embedded by a real sentence encoder, which only a fit and `with_items` need."""

import os
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import kuaisim
from kuaisim.core.errors import InputError, ResultWarning
from kuaisim.data.custom.description import DEFAULT_ENCODER

FOOD = ["pizza", "pasta", "salad", "soup", "bread", "cheese", "curry", "noodles", "rice", "steak"]
SPORT = ["football", "tennis", "golf", "rugby", "hockey", "cricket", "boxing", "skiing", "rowing"]
FRAMES = ["all about", "a guide to", "why we love", "the best"]
TITLES = [f"{frame} {word}" for word in FOOD + SPORT for frame in FRAMES]
ITEMS = pd.DataFrame({"item_id": range(len(TITLES)), "title": TITLES})


@pytest.fixture(scope="module")
def log():
    """Everybody likes food better than sport."""
    rng = np.random.default_rng(0)
    items = rng.integers(len(TITLES), size=4000)
    clicks = rng.random(4000) < np.where(items < len(FOOD) * len(FRAMES), 0.6, 0.1)
    return pd.DataFrame(
        {"user_id": rng.integers(100, size=4000), "item_id": items, "click": clicks}
    )


def fit(log, **keys):
    described = {"behaviours": "click", "columns": {"timestamp": None}, "item_text": "title"}
    return kuaisim.fit(log, item_features=ITEMS, **described, **keys)


def rewards_of(simulator, titles):
    ids = np.arange(1000, 1000 + len(titles))
    simulator = simulator.with_items(pd.DataFrame({"item_id": ids, "title": titles}))
    return simulator.reward(np.zeros_like(ids), ids[:, None])


def save_encoder(folder):
    """Save an encoder that averages random vectors of the words."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import StaticEmbedding
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = ["?", *sorted({*" ".join(TITLES).split()})]
    tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    encoder = SentenceTransformer(modules=[StaticEmbedding(tokenizer, embedding_dim=48)])
    encoder.save(str(folder), create_model_card=False)


def test_an_encoder_in_a_folder_is_needed_to_fit_and_not_to_open(log, tmp_path, monkeypatch):
    pytest.importorskip("sentence_transformers")
    save_encoder(tmp_path / "encoder")
    fit(log, text_encoder=tmp_path / "encoder").save(tmp_path / "simulator")
    simulator = kuaisim.load_simulator(tmp_path / "simulator")
    with pytest.warns(ResultWarning, match="1 new item.* no text"):
        food, empty, sport = rewards_of(simulator, ["pizza pasta", "", "golf tennis"])
    assert food > empty > sport

    shutil.rmtree(tmp_path / "encoder")
    with pytest.raises(InputError, match=r"encoder cannot be loaded .* That folder must hold"):
        rewards_of(simulator, ["pizza"])
    monkeypatch.setitem(sys.modules, "sentence_transformers", None)
    assert kuaisim.evaluate("random", tmp_path / "simulator", "listwise", users=8).metrics


def test_without_the_extra_the_message_names_it(log, monkeypatch):
    monkeypatch.setitem(sys.modules, "sentence_transformers", None)
    with pytest.raises(InputError, match=r"kuaisim\[text\], or .* item_vectors"):
        fit(log)


@pytest.mark.integration
def test_offline_the_command_prints_one_message(log, tmp_path):
    pytest.importorskip("sentence_transformers")
    log.to_csv(tmp_path / "log.csv", index=False)
    ITEMS.to_csv(tmp_path / "items.csv", index=False)
    keys = "log: log.csv\ncolumns: {timestamp: null}\nitem_features: items.csv\nitem_text: title"
    (tmp_path / "log.yaml").write_text(keys)
    command = ["-m", "kuaisim", "fit", tmp_path / "log.yaml", "--out", tmp_path / "simulator"]
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "empty")}
    result = subprocess.run([sys.executable, *command], env=offline, capture_output=True, text=True)
    assert result.returncode
    assert "Traceback" not in result.stderr
    assert " ".join(result.stderr.split()).count("a folder with a copy as text_encoder") == 1


@pytest.mark.learning
def test_the_default_encoder_knows_words_that_the_log_never_had(log):
    hub = pytest.importorskip("huggingface_hub")
    if not isinstance(hub.try_to_load_from_cache(DEFAULT_ENCODER, "modules.json"), str):
        pytest.skip(f"{DEFAULT_ENCODER} is not in the cache that HF_HOME names")
    titles = ["sushi", "lasagne recipes", "baking a cake", "basketball", "swimming", "a marathon"]
    rewards = rewards_of(fit(log), titles)
    assert rewards[:3].min() > rewards[3:].max()
