import json
import pickle

import pandas as pd
import pytest
import torch

import kuaisim
from kuaisim.core.errors import ResultWarning

pytestmark = pytest.mark.filterwarnings("ignore::kuaisim.core.errors.ResultWarning")


@pytest.fixture(scope="module")
def ids(simulator):
    return kuaisim.semantic_ids(simulator)


def test_every_item_has_its_own_id_and_neighbours_share_a_first_code(ids, simulator):
    assert list(ids.table) == ["item_id", "a", "b", "c"]
    assert ids.parse(ids.text(simulator.item_ids)) == simulator.item_ids.tolist()
    assert ids.collisions.empty
    vectors, first = simulator.catalogue.item_vectors, torch.tensor(ids.table["a"])
    assert (first[torch.cdist(vectors, vectors).argsort()[:, 1]] == first).float().mean() > 0.5


def test_a_broken_id_spoils_only_itself(ids, simulator):
    first, second = simulator.item_ids[:2]
    one, two = ids.text([first]), ids.text([float(second)])
    spaced = one.replace("><", "> <")
    text = f"<b_1> Try {spaced}, <a_0><b_0> <a_0><b_0><c_999> <sid_1>{two}{one}<c_0>."
    assert ids.parse(text) == [None, first, None, None, second, None]


@pytest.mark.parametrize("form", ["csv", "parquet", "records", "index", "lists", "text", "dict"])
def test_own_ids_are_the_same_in_every_form(ids, simulator, form, tmp_path):
    table, file = ids.table[::-1], tmp_path / f"ids.{form}"
    texts = {item: ids.text([item]) for item in table["item_id"]}
    given = file = file if form in ("csv", "parquet") else tmp_path / "ids.json"
    if form == "csv":
        table.to_csv(file)
        pd.read_csv(file).reset_index().to_csv(file, sep=";", encoding="utf-8-sig")
    elif form == "parquet":
        table.sample(frac=1, random_state=0).iloc[:, ::-1].to_parquet(file)
    elif form == "records":
        table.to_json(file, orient="records")
    elif form == "index":
        file.write_text(json.dumps({k: v.replace("><", "> <").split() for k, v in texts.items()}))
    elif form == "lists":
        given = table[["item_id"]].assign(sid=table[["a", "b", "c"]].to_numpy().tolist())
    elif form == "text":
        given = pd.DataFrame(texts.items(), columns=["itemId", "sid"])
    else:
        given = {row[0]: row[1:] for row in table.to_numpy()}
    own = kuaisim.semantic_ids(simulator, given)
    pd.testing.assert_frame_equal(own.table, ids.table)
    assert own.tokens == ids.tokens


def test_a_shared_id_is_reported_and_stands_for_the_item_with_most_rows(simulator):
    rare, other, common = simulator.item_ids[simulator.catalogue.item_counts.argsort()[[0, 9, -1]]]
    shared = ["<s_a_1>", "<s_b_2>"]
    given = {rare: shared, common: shared, other: [*shared, "<s_c_0>"], "gone": ["<s_a_5>"]}
    with pytest.warns(ResultWarning) as caught:
        own = kuaisim.semantic_ids(simulator, given)
    starts = ["1 of the 4 semantic", "297 of the simulator's", "The 3 items have only 2 different"]
    assert all(map(str.startswith, [str(note.message) for note in caught], starts))
    assert len(caught) == 3
    assert own.collisions.to_dict("records") == [{"item_id": rare, "parsed_as": common}]
    assert own.parse(own.text([rare, other]) + "<s_a_5>") == [common, other, None]
    assert kuaisim.semantic_ids(simulator, own.table).table.equals(own.table)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("ids.csv", "item_id,a,b\n1,,2\n", "the code ''"),
        ("ids.csv", "item_id,a,b\n1,-1,2\n", "the code '-1'"),
        ("ids.csv", "item_id,a,title\n1,3,Cats\n", "only a column for each level"),
        ("ids.csv", "id,a\n1,3\n", "no column item_id"),
        ("ids.csv", "item_id\n1\n", "no column of codes"),
        ("ids.csv", "item_id,a\n1,\n", "has 0 codes"),
        ("ids.csv", "item_id,a\nnothing,1\n", "Use the log's own item ids"),
        ("ids.json", "{}", "Use the log's own item ids"),
        ("ids.json", '{"1": [1], "1": [2]}', "has two semantic ids"),
        ("ids.json", '{"1": ["<a_1>", "<a_2>"]}', "a name of its own"),
        ("ids.json", '{"1": ["<a_1>"', "not valid JSON"),
    ],
)
def test_bad_ids_get_a_clear_error(simulator, tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(kuaisim.InputError, match=message):
        kuaisim.semantic_ids(simulator, tmp_path / name)


def test_codes_are_parsed_as_their_tokens_are(ids, simulator):
    codes = ids.table[["a", "b", "c"]]
    for given in (codes, torch.tensor(codes.to_numpy()), codes.to_numpy().ravel().tolist()):
        assert ids.parse(given) == simulator.item_ids.tolist()
    first, second = simulator.item_ids[:2]
    mixed = kuaisim.semantic_ids(simulator, {first: [0], second: [0, 1]})
    assert mixed.parse([[0, -1], [0, 1], [0, 7]]) == [first, second, None]
    with pytest.raises(kuaisim.InputError, match="differ in length"):
        mixed.allowed_codes(torch.zeros(1, 0))
    for bad in (3, None, [1, 2], [0.5, 1, 2], [[1, 2, 3], [1]]):
        with pytest.raises(kuaisim.InputError, match="3 integer codes"):
            ids.parse(bad)


@pytest.mark.parametrize("length", [0, 1, 2])
def test_the_allowed_codes_are_those_that_lead_to_an_item(simulator, length):
    seeded, items = torch.Generator().manual_seed(0), simulator.item_ids[:30].tolist()
    codes = dict(zip(items, torch.randint(4, (30, 3), generator=seeded).tolist(), strict=True))
    own = kuaisim.semantic_ids(simulator, codes)
    prefixes = torch.randint(-1, 5, (90, length), generator=seeded)
    excluded = [[*items[: row % 31], "left out"] for row in range(90)]
    masks = own.allowed_codes(prefixes, excluded)
    for prefix, skipped, mask in zip(prefixes.tolist(), excluded, masks, strict=True):
        left = [row for row in codes.values() if row not in map(codes.get, skipped)]
        expected = {row[length] for row in left if row[:length] == prefix}
        assert set(mask.nonzero()[:, 0].tolist()) == expected
    assert own.allowed_codes(prefixes).equal(own.allowed_codes(prefixes, [[]] * 90))
    with pytest.raises(kuaisim.InputError, match="0 to 2 codes"):
        own.allowed_codes(torch.zeros(1, 3).long())


def new_tokenizer():
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({"<unk>": 0, "<eos>": 1}, unk_token="<unk>"))
    special = {"unk_token": "<unk>", "eos_token": "<eos>", "pad_token": "<eos>"}
    return PreTrainedTokenizerFast(tokenizer_object=words, padding_side="left", **special)


@pytest.mark.parametrize("search", [{"do_sample": True}, {"num_beams": 8}], ids=str)
@pytest.mark.parametrize("lengths", ["equal", "mixed"])
def test_an_untrained_model_writes_only_new_and_different_items(ids, simulator, search, lengths):
    from transformers import GPT2Config, GPT2LMHeadModel

    items = simulator.item_ids[:7].tolist()
    if lengths == "mixed":
        codes = [[0], [0, 0], [0, 1], [0, 1, 0], [1, 0], [1, 1], [2]]
        ids = kuaisim.semantic_ids(simulator, dict(zip(items, codes, strict=True)))
    tokenizer, histories = new_tokenizer(), [items[:3], items[-1:]]
    tokenizer.add_tokens(ids.tokens)
    config = GPT2Config(
        vocab_size=len(tokenizer), n_embd=8, n_layer=1, n_head=1, bos_token_id=1, eos_token_id=1
    )
    prompts = tokenizer(list(map(ids.text, histories)), return_tensors="pt", padding=True)
    length = prompts["input_ids"].shape[1]
    allowed = pickle.loads(
        pickle.dumps(ids.prefix_allowed_tokens_fn(tokenizer, length, 4, histories))
    )
    written = GPT2LMHeadModel(config).generate(
        **prompts,
        **search,
        prefix_allowed_tokens_fn=allowed,
        num_return_sequences=8,
        max_new_tokens=20,
    )
    slates = [ids.parse(text) for text in tokenizer.batch_decode(written[:, length:])]
    assert len({tuple(slate) for slate in slates}) > 8
    for row, slate in enumerate(slates):
        assert len(slate) == len({*slate} - {None, *histories[row // 8]}) == 4


def test_a_tokenizer_needs_the_tokens_as_ordinary_ones(ids):
    special = new_tokenizer()
    special.add_tokens(ids.tokens, special_tokens=True)
    for tokenizer in (new_tokenizer(), special):
        with pytest.raises(kuaisim.InputError, match="add_tokens"):
            ids.prefix_allowed_tokens_fn(tokenizer, 0)
