"""Semantic ids as a language model writes them: tokens such as `<a_60>`, in the log's own ids."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any
from warnings import warn

import numpy as np
import pandas as pd
import torch
from pandas.api.types import is_list_like
from pydantic import Field
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from kuaisim.core.errors import InputError, ResultWarning
from kuaisim.core.settings import Seed, Settings
from kuaisim.ranking.id_files import LEVEL_NAMES, TOKEN, IdSource, Tokens, read_ids
from kuaisim.ranking.semantic_ids import PrefixTree, item_codes
from kuaisim.simulator.catalogue import Catalogue, as_text
from kuaisim.simulator.observation import PADDING
from kuaisim.simulator.simulator import SimulatorLike, as_simulator


class SemanticIds:
    """The items' semantic ids, which `semantic_ids` returns.

    Example:
        ```python
        ids = kuaisim.semantic_ids("sims/kuairand")
        text = ids.text(ids.table["item_id"][:2])
        print(text, ids.parse(text))
        ```
    """

    def __init__(self, catalogue: Catalogue, tokens: Mapping[int, Tokens]) -> None:
        """`tokens` holds the ids by item index."""
        item_ids, counts = catalogue.item_ids.tolist(), catalogue.item_counts.tolist()
        items = sorted(tokens)
        self._tokens = {str(item_ids[item]): tokens[item] for item in items}
        self._items: dict[Tokens, Any] = {}
        for item in sorted(items, key=lambda item: -counts[item]):
            self._items.setdefault(tokens[item], item_ids[item])
        distinct = {token for own in tokens.values() for token in own}
        parts = {token: TOKEN.findall(token)[0] for token in distinct}
        self._levels = [parts[token][0] for token in max(tokens.values(), key=len)]
        self.tokens: list[str] = sorted(
            parts, key=lambda token: (parts[token][0], int(parts[token][1]), token)
        )
        """Every token that an id has, to add to a tokenizer."""
        self._codes = {own: tuple(int(parts[token][1]) for token in own) for own in self._items}
        self._items_of_codes = {self._codes[own]: item for own, item in self._items.items()}
        self.codebook_size: int = max(map(max, self._items_of_codes)) + 1
        """C, which is one more than the largest code."""
        codes = (self._codes[tokens[item]] for item in items)
        self.table = pd.DataFrame([dict(zip(LEVEL_NAMES, own, strict=False)) for own in codes])
        """A DataFrame of `item_id`, and of each level's code in the columns `a`, `b` and so on."""
        self.table = self.table.astype("Int64" if self.table.isna().any(axis=None) else "int64")
        self.table.insert(0, "item_id", catalogue.item_ids[items])
        pairs = ((item_ids[item], self._items[tokens[item]]) for item in items)
        self.collisions = pd.DataFrame(
            [pair for pair in pairs if pair[0] != pair[1]], columns=["item_id", "parsed_as"]
        )
        """A DataFrame of each `item_id` that cannot be written, because its semantic id is
        `parsed_as` another item."""

    def text(self, item_ids: Iterable[object]) -> str:
        """Return the tokens of a list of the log's item ids, joined as one text."""
        return "".join(token for tokens in self._of_items(item_ids) for token in tokens)

    def parse(self, written: Any) -> list[Any]:
        """Return the item ids that a text or codes name, in order, with None for each invalid id.

        In a text or a list of tokens, an id runs from a token of the first level to the next such
        token, and other text is ignored. Codes are a tensor or lists of integers, with one for each
        level of each id, as in `table`. An id with fewer levels is padded with -1.
        """
        if isinstance(written, str):
            return self._parse_text(written)
        written = written.tolist() if isinstance(written, Tensor | np.ndarray) else written
        if isinstance(written, list | tuple) and all(isinstance(token, str) for token in written):
            return self._parse_text("".join(written))
        codes, levels = _integers(written), len(self._levels)
        if codes is None or not codes.dim() or codes.shape[-1] % levels:
            raise InputError(
                f"cannot read {written!r:.60} as semantic ids. Give a text of tokens such as "
                f"{self.tokens[0]}, or {levels} integer codes for each item."
            )
        rows = codes.reshape(-1, levels).tolist()
        unpadded = (tuple(code for code in row if code != PADDING) for row in rows)
        return [self._items_of_codes.get(own) for own in unpadded]

    def allowed_codes(
        self, prefixes: Tensor, excluded: Sequence[Iterable[object]] | None = None
    ) -> Tensor:
        """Return (B, C) booleans on the prefixes' device: which next codes lead to an item.

        Args:
            prefixes: A row for each of B ids, with its codes so far. At first it has no columns.
            excluded: For each row, the ids of items not to lead to, such as its history.
        """
        tree, given = self._tree, _integers(prefixes)
        if given is None or given.dim() != 2 or given.shape[1] >= tree.levels:
            raise InputError(f"prefixes: give a row of 0 to {tree.levels - 1} codes for each id.")
        skipped = None
        if excluded is not None:
            if len(excluded) != len(given):
                raise InputError(f"excluded: give a list of ids for each of {len(given):,} rows.")
            lists = (map(self._leaves.get, self._of_items(own, strict=False)) for own in excluded)
            skipped = pad_sequence([torch.tensor([*own, PADDING]) for own in lists], True, PADDING)
        nodes, exists = given.new_zeros(len(given), 1), given.new_ones(len(given), 1).bool()
        for level, codes in enumerate(given.T[..., None]):
            known = codes.clamp(0, self.codebook_size - 1)
            exists &= (codes == known) & tree.allowed(level, nodes)[:, 0].gather(1, known)
            nodes = tree.descend(level, nodes, known)
        allowed = tree.allowed(given.shape[1], nodes, skipped)[:, 0] & exists
        return allowed.to(getattr(prefixes, "device", "cpu"))

    @cached_property
    def _tree(self) -> PrefixTree:
        if self.table.isna().any(axis=None):
            raise InputError("these ids differ in length. Give every item a code at each level.")
        return PrefixTree(torch.tensor(list(self._codes.values())))

    @cached_property
    def _leaves(self) -> dict[Tokens, int]:
        return {own: leaf for leaf, own in enumerate(self._codes)}

    def _parse_text(self, text: str) -> list[Any]:
        groups: list[list[str]] = []
        for match in TOKEN.finditer(text):
            if match[1] in self._levels:
                if match[1] == self._levels[0] or not groups:
                    groups.append([])
                groups[-1].append(match[0])
        return [self._items.get(tuple(group)) for group in groups]

    def prefix_allowed_tokens_fn(
        self,
        tokenizer: Any,
        prompt_length: int,
        slate_size: int = 1,
        excluded: Sequence[Iterable[object]] | None = None,
    ) -> Callable[[int, Tensor], list[int]]:
        """Return that argument of Hugging Face's `generate`, which then writes only valid slates.

        Args:
            tokenizer: The model's tokenizer, to which `tokens` have been added.
            prompt_length: The number of columns of the prompts' `input_ids`. For an
                encoder-decoder model it is 1, the decoder's first token.
            slate_size: How many different items to write before the end token.
            excluded: For each prompt, the ids of items not to write, such as its history.
        """
        numbers = {token: _token_number(tokenizer, token) for token in self.tokens}
        if tokenizer.eos_token_id is None:
            raise InputError("the tokenizer has no end token. Set its `eos_token`.")

        def numbered(ids: Iterable[Tokens]) -> set[_Numbers]:
            return {tuple(numbers[token] for token in tokens) for tokens in ids}

        lists = () if excluded is None else excluded
        skipped = [numbered(self._of_items(own, strict=False)) for own in lists]
        return _AllowedTokens(
            numbered(self._items), skipped, prompt_length, slate_size, tokenizer.eos_token_id
        )

    def _of_items(self, item_ids: Any, strict: bool = True) -> list[Tokens]:
        if not is_list_like(item_ids):
            raise InputError(f"give a list of item ids, such as [{item_ids!r}].")
        given = item_ids.tolist() if isinstance(item_ids, Tensor) else list(item_ids)
        texts = [str(item) for item in given]
        if not all(text in self._tokens for text in texts):
            texts = as_text(given).tolist()  # It is slow, and a data set has many short lists.
        missing = [text for text in texts if text not in self._tokens]
        if missing and strict:
            raise InputError(
                f"the item {missing[0]} has no semantic id. `table` lists those that do."
            )
        return [self._tokens[text] for text in texts if text in self._tokens]

    def __repr__(self) -> str:
        return f"<SemanticIds: {len(self.table):,} items, {len(self._levels)} levels>"


class _Arguments(Settings):
    levels: int = Field(ge=1, le=len(LEVEL_NAMES))
    codebook_size: int | None = Field(ge=1)
    seed: Seed


def semantic_ids(
    simulator: SimulatorLike,
    ids: IdSource | None = None,
    *,
    levels: int = 3,
    codebook_size: int | None = None,
    seed: int = 0,
) -> SemanticIds:
    """Give each item a semantic id, which is a few tokens such as `<a_6><b_0><c_21>`.

    The ids come from residual k-means on the items' text or given vectors, or else on the vectors
    that policies see. No two are equal, and `with_items` changes no earlier item's id.

    Args:
        simulator: A simulator or its folder.
        ids: Your own ids instead: a table of `item_id` and a column for each level, a dict from
            item ids to lists of codes, or a JSON file of one, such as MiniOneRec's `index.json`.
            An id that several items share stands for the one with the most training rows.
        levels: The number of tokens in an id.
        codebook_size: The number of codes at each level. By default it is the smallest that gives
            four possible ids for each item.
        seed: The seed of the k-means.

    Returns:
        The `SemanticIds`.

    Example:
        ```python
        kuaisim.semantic_ids("sims/kuairand").table.to_csv("ids.csv", index=False)
        print(kuaisim.semantic_ids("sims/kuairand", "ids.csv").tokens[:3])
        ```
    """
    catalogue = as_simulator(simulator).catalogue
    if ids is not None:
        return _own_ids(catalogue, read_ids(ids))
    given = _Arguments.parse({"levels": levels, "codebook_size": codebook_size, "seed": seed})
    codes = item_codes(catalogue, **given.model_dump()).tolist()
    tokens = (tuple(map("<{}_{}>".format, LEVEL_NAMES, row)) for row in codes)
    return SemanticIds(catalogue, dict(enumerate(tokens)))


def _own_ids(catalogue: Catalogue, given: dict[str, Tokens]) -> SemanticIds:
    items = zip(catalogue.item_indices(list(given)).tolist(), given.values(), strict=True)
    known = {item: tokens for item, tokens in items if item >= 0}
    if not known:
        raise InputError(
            f"ids: none is of an item of the simulator, such as {catalogue.item_ids[0]}. Use the "
            "log's own item ids."
        )
    ids, notes = SemanticIds(catalogue, known), []
    if len(known) < len(given):
        notes.append(
            f"{len(given) - len(known):,} of the {len(given):,} semantic ids are of items that "
            "are not in the simulator, and count as invalid."
        )
    if len(known) < catalogue.n_items:
        notes.append(
            f"{catalogue.n_items - len(known):,} of the simulator's {catalogue.n_items:,} items "
            "have no semantic id, and cannot be written."
        )
    if len(ids.collisions):
        notes.append(
            f"The {len(known):,} items have only {len(known) - len(ids.collisions):,} different "
            "semantic ids. A shared id stands for the item with the most training rows, and "
            "`collisions` lists the others."
        )
    for note in notes:
        warn(note, ResultWarning, stacklevel=3)
    return ids


def _integers(values: Any) -> Tensor | None:
    """Return integers as a tensor on the CPU, or None if they are anything else, or ragged."""
    try:
        array = np.asarray(values.cpu() if isinstance(values, Tensor) else values)
    except (ValueError, TypeError, RuntimeError):
        return None
    is_whole = array.dtype.kind in "iu" or not array.size
    return torch.from_numpy(array.astype(np.int64)) if is_whole else None


def _token_number(tokenizer: Any, token: str) -> int:
    numbers: list[int] = tokenizer.encode(token, add_special_tokens=False)
    if len(numbers) != 1 or tokenizer.decode(numbers, skip_special_tokens=True).strip() != token:
        raise InputError(
            f"the tokenizer does not have {token} as one ordinary token. Call "
            "`tokenizer.add_tokens(ids.tokens)`, and not `add_special_tokens`."
        )
    return numbers[0]


_Numbers = tuple[int, ...]
"""A semantic id, or the start of one, as a tokenizer's numbers."""
_END = -1
"""It follows an id's last token, since one id may be the start of a longer one."""


class _AllowedTokens:
    """Unlike `PrefixTree`, it takes one sequence at a time, and ids of different lengths."""

    def __init__(
        self,
        ids: set[_Numbers],
        excluded: list[set[_Numbers]],
        prompt_length: int,
        slate_size: int,
        end_token: int,
    ) -> None:
        self._counts = _continuations(ids)
        self._excluded, self._prompt_length = excluded, prompt_length
        self._slate_size, self._end_token = slate_size, end_token

    def __call__(self, prompt: int, sequence: Tensor) -> list[int]:
        written: list[_Numbers] = []
        for number in sequence[self._prompt_length :].tolist():
            if number in self._counts[()] or not written:
                written.append(())
            written[-1] += (number,)
        *done, prefix = written or [()]
        # Beam search also asks about beams that have ended or are impossible.
        return self._after(prompt, done, prefix) or [self._end_token]

    def _after(self, prompt: int, done: list[_Numbers], prefix: _Numbers) -> list[int]:
        if len(done) >= self._slate_size or prefix not in self._counts:
            return []
        used = {*done, *(self._excluded[prompt] if self._excluded else ())}
        left = self._counts[prefix] - _continuations(used).get(prefix, Counter())
        allowed = [number for number in left if number != _END]
        if _END in left:
            allowed += self._after(prompt, [*done, prefix], ()) or [self._end_token]
        return allowed


def _continuations(ids: Iterable[_Numbers]) -> dict[_Numbers, Counter[int]]:
    """Count the ids that go on from each prefix with each token."""
    counts: dict[_Numbers, Counter[int]] = defaultdict(Counter)
    for numbers in ids:
        for level, number in enumerate((*numbers, _END)):
            counts[numbers[:level]][number] += 1
    return dict(counts)
