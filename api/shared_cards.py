"""Plans memory for cards on which one model's encoder may lie beside another's denoiser.

Every model is given the most that any model needs in each pool. From that, all workers on a shared
card find the same plan, and a smaller model offloads only enough to stay within it. When an added
model changes the plan, a loaded stage changes its offloading in place.
"""

from collections.abc import Sequence
from dataclasses import replace

from .catalog import ServedModel
from .memory import PoolNeeds


def plan_together(models: Sequence[ServedModel]) -> tuple[ServedModel, ...]:
    """Return the models, each with the most that any of them needs in every pool.

    From that, all workers on a card choose the same measures, whichever models they run.
    """
    by_pool: dict[str, PoolNeeds] = {}
    for model in models:
        if model.info.memory is None:
            continue
        for stage, pool in model.pools.items():
            needs = model.info.memory.in_pool(stage)
            by_pool[pool] = needs.at_least(by_pool.get(pool, needs))
    if len(models) == 1:
        by_pool = {}

    planned = []
    for model in models:
        info = model.info
        if info.memory is not None:
            memory = replace(info.memory, pools=dict(model.pools), all_models=by_pool)
            info = replace(info, memory=memory)
        planned.append(replace(model, info=info))
    return tuple(planned)
