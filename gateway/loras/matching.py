"""Decides which of the stored groups of adapters each served model gets."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum, auto

from ...api.catalog import ServedModel

SHARED = ""  # the owner of the adapters that an admin has added. No key has this name


@dataclass(frozen=True)
class Entry:
    """What an adapter's name stands for."""

    version: str
    memory_bytes: int = 0  # the most that it takes on a worker. It is known for a key's own


@dataclass(frozen=True)
class LoraGroup:
    """The added adapters of one model, and what is known of that model."""

    by_owner: dict[str, dict[str, Entry]] = field(default_factory=dict)  # and then by name
    entry_name: str = ""  # the model's name under `models:`, if it has ever had one
    # The model's name, if it was last served without `models:`. It is "" where that is not known.
    folder_name: str | None = None
    lineage: tuple[str, ...] = ()  # as in ServedModel

    def __len__(self) -> int:
        return sum(len(entries) for entries in self.by_owner.values())

    @property
    def versions(self) -> set[str]:
        return {entry.version for entries in self.by_owner.values() for entry in entries.values()}


class Claim(IntEnum):
    """The reasons for which a model gets a group, the strongest first."""

    SAME_ENTRY = auto()
    SAME_WEIGHTS_AND_NAME = auto()
    SAME_WEIGHTS = auto()
    SAME_FOLDER_NAME = auto()
    NAMED_AFTER_THE_FOLDER = auto()
    SUCCESSOR = auto()
    NAMED_AFTER_THE_ENTRY = auto()


def match_groups(
    groups: Sequence[LoraGroup], models: Sequence[ServedModel], follows_weights: bool
) -> tuple[dict[str, LoraGroup], list[LoraGroup]]:
    """Return a group for each model, by the name of its entry, and the groups that are left over.

    `groups` has the most recently served first. With `follows_weights`, a name that the operator
    did not choose gives a model no claim on the adapters of other weights.
    """
    claims = []
    for group_number, group in enumerate(groups):
        for model_number, model in enumerate(models):
            claim = _claim(model, group, follows_weights, is_first=model_number == 0)
            if claim is not None:
                claims.append((claim, group_number, model_number))

    matched: dict[str, LoraGroup] = {}
    left_over = dict(enumerate(groups))
    for _, group_number, model_number in sorted(claims):
        model = models[model_number]
        if group_number in left_over and model.entry_name not in matched:
            matched[model.entry_name] = left_over.pop(group_number)

    served = {}
    for model in models:
        served[model.entry_name] = _given_to(model, matched.get(model.entry_name, LoraGroup()))
    return served, list(left_over.values())


def _claim(
    model: ServedModel, group: LoraGroup, follows_weights: bool, is_first: bool
) -> Claim | None:
    if model.is_listed and group.entry_name:
        if group.entry_name == model.name:
            return Claim.SAME_ENTRY
        return None

    if follows_weights and group.lineage and model.lineage:
        if not _has_same_weights(model, group):
            return None
        if model.info.name in (group.folder_name, group.entry_name):
            return Claim.SAME_WEIGHTS_AND_NAME
        return Claim.SAME_WEIGHTS

    if group.folder_name == model.info.name:
        return Claim.SAME_FOLDER_NAME
    if group.folder_name == model.name:
        return Claim.NAMED_AFTER_THE_FOLDER
    if group.folder_name is not None and is_first:
        is_of_unknown_model = group.folder_name == ""
        if is_of_unknown_model or not follows_weights:
            return Claim.SUCCESSOR
    if group.entry_name == model.name:
        return Claim.NAMED_AFTER_THE_ENTRY
    return None


def _has_same_weights(model: ServedModel, group: LoraGroup) -> bool:
    return not set(group.lineage).isdisjoint(model.lineage)


def _given_to(model: ServedModel, group: LoraGroup) -> LoraGroup:
    """Note in a group which model now has it."""
    # A lineage that still fits stays, or a series of swapped denoisers could lead to any model.
    if not _has_same_weights(model, group):
        group = replace(group, lineage=model.lineage)
    if model.is_listed:
        return replace(group, entry_name=model.name, folder_name=None)
    return replace(group, folder_name=model.name)
