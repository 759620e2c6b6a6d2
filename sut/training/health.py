"""Spotting the two ways in which a SUT quietly stops being one."""

from sut.config import ModelConfig
from sut.training.metrics import Record

NEARLY_ALL = 0.98


def find_problems(record: Record, config: ModelConfig) -> dict[str, str]:
    """A warning for each router or stack that has one."""
    problems = {}
    for router, load in record["expert_load"].items():
        k = (config.feed_forward if router.endswith("feed_forward") else config.attention).top_k
        share = sum(sorted(load)[-k:])
        if k < len(load) and share >= NEARLY_ALL:
            problems[router] = (
                f"routing has collapsed in {router}: {k} of its {len(load)} experts take "
                f"{share:.0%} of the load. Raise loss.mim_weight, or lower the learning rate."
            )
    for stack, shares in record["halting_depth"].items():
        for depth, share in enumerate(shares[:-1], start=1):
            if share >= NEARLY_ALL:
                problems[stack] = (
                    f"tokens halt all at once in the {stack}: {share:.0%} stop after step {depth} "
                    f"of {len(shares)}. Lower loss.act_weight or model.halting_bias, or set "
                    "loss.act_warmup."
                )
    return problems
