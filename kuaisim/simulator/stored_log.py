"""What a simulator keeps of its log, so that it can be refitted and rankers can be tested on it."""

from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from kuaisim.core.serialization import Bundle, Part
from kuaisim.data.dataset import Dataset, Split
from kuaisim.data.history import Histories
from kuaisim.simulator.catalogue import Catalogue
from kuaisim.simulator.exposure import Block
from kuaisim.simulator.report import FitReport


@dataclass(frozen=True)
class StoredLog:
    dataset: Dataset
    """Once stored, it has no days and no sessions, and counts as a log without times."""
    split: Split
    block: Block
    times: Tensor | None = None
    """(R,) Unix milliseconds. Release 0.2.0 kept only the order of each user's rows."""

    def before_test(self) -> Self:
        """Return the log without its test rows."""
        kept = ~self.split.test
        split = Split(*(mask[kept] for mask in vars(self.split).values()))
        times = None if self.times is None else self.times[kept]
        return replace(self, dataset=self.dataset.select(kept), split=split, times=times)

    def stored(self) -> dict[str, Part]:
        """Return the files. The logged rows themselves are the simulator's `histories`."""
        dataset = self.dataset
        block = {"block_users": self.block.users, "block_items": self.block.items}
        tensors = {**vars(self.split), **block}
        if dataset.timed or self.times is not None:
            tensors["times"] = dataset.times
        else:
            tensors["order"] = dataset.past_lengths().int()
        if dataset.propensities is not None:
            tensors["propensities"] = dataset.propensities
        parts: dict[str, Part] = {"log": tensors}
        if dataset.unbiased is not None and dataset.randomised:
            parts["randomised"] = dataset.unbiased.rows.tensors()
        return parts

    @classmethod
    def from_stored(
        cls, bundle: Bundle, catalogue: Catalogue, rows: Histories, report: FitReport
    ) -> Self:
        tensors = bundle.tensors("log")
        times = tensors.get("times")
        if report.choices is not None:
            rates = {catalogue.behaviours.primary: report.choices.rate}
        else:
            assert report.correction is not None
            rates = report.correction.stated_rates
        dataset = Dataset(
            name=bundle.about["name"],
            behaviours=catalogue.behaviours,
            user_ids=catalogue.user_ids,
            item_ids=catalogue.item_ids,
            user_attributes=catalogue.user_attributes,
            item_attributes=catalogue.item_attributes,
            item_titles=catalogue.item_titles,
            contexts=catalogue.contexts,
            timed=False,
            split=report.split,
            random_rates=rates,
            amounts=tuple(catalogue.amounts),
            positives_only=report.choices is not None,
            propensities=tensors.get("propensities"),
            **_untimed(rows, tensors["order"] if times is None else times),
        )
        if "randomised" in bundle.parts:
            random = Histories(rows.n_users, **bundle.tensors("randomised"))
            unbiased = replace(dataset, propensities=None, **_untimed(random, random.positions))
            dataset = replace(dataset, unbiased=unbiased, randomised=True)
        split = Split(tensors["train"], tensors["valid"], tensors["test"])
        return cls(dataset, split, Block(tensors["block_users"], tensors["block_items"]), times)


def _untimed(rows: Histories, order: Tensor) -> dict[str, Any]:
    zeros = torch.zeros(len(rows), dtype=torch.int64)
    return {"rows": rows, "times": order.long(), "days": zeros, "session_keys": zeros}
