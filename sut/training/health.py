"""Spotting the ways in which a SUT quietly stops being one, or cannot do its task."""

from collections.abc import Iterator

from sut.config import ModelConfig
from sut.data.examples import Examples
from sut.data.lengths import longest_by_stack
from sut.model.attention.connectivity import draw_masks, layer_masks, reachability
from sut.model.halting.step_count import log_steps
from sut.training.metrics import Record

NEARLY_ALL = 0.98
MAX_DRAWN_LENGTH = 8192  # Masks are quadratic, so a longer row is judged by one of this length.


def find_problems(record: Record, config: ModelConfig, balance: str = "mim") -> dict[str, str]:
    """A warning for each router or stack that has one."""
    problems, key = {}, "loss.bias_rate" if balance == "bias" else "loss.mim_weight"
    for router, load in record["expert_load"].items():
        k = (config.feed_forward if router.endswith("feed_forward") else config.attention).top_k
        share = sum(sorted(load)[-k:])
        if k < len(load) and share >= NEARLY_ALL:
            problems[router] = (
                f"routing has collapsed in {router}: {k} of its {len(load)} experts take "
                f"{share:.0%} of the load. Raise {key}, or lower the learning rate."
            )
    # With logarithmic steps, or a drawn depth and no halting, tokens are meant to stop together.
    choose_depth = config.halting and not config.log_steps
    for stack, shares in record["halting_depth"].items() if choose_depth else ():
        for depth, share in enumerate(shares[:-1], start=1):
            if share >= NEARLY_ALL:
                problems[stack] = (
                    f"tokens halt all at once in the {stack}: {share:.0%} stop after step {depth} "
                    f"of {len(shares)}. Lower loss.act_weight or model.halting_bias, or set "
                    "loss.act_warmup."
                )
    return problems


def pattern_warnings(config: ModelConfig, examples: Examples) -> Iterator[str]:
    """For each stack whose pattern cannot connect the tokens of its longest example in time."""
    if config.attention.pattern == "dense":
        return
    for stack, length in longest_by_stack(config, examples).items():
        causal = config.stacks[stack]
        steps = log_steps(length, config.steps) if config.log_steps else config.steps
        layers = [*range(config.prelude + steps * config.group), *range(-config.coda, 0)]
        if config.attention.pattern == "local":
            too_far = len(layers) * config.attention.pattern_width + 1
            pair = (too_far, 0) if causal else (0, too_far)
            unreachable = pair if too_far < length else None
        else:
            length = min(length, MAX_DRAWN_LENGTH)
            masks = layer_masks(config.attention, draw_masks(config.attention, length, causal))
            unreachable = reachability(masks, causal, layers).unreachable
        if unreachable:
            token, source = unreachable
            yield (
                f"the attention pattern cannot connect all {length} tokens in the {stack}'s "
                f"{len(layers)} layers: token {token} never hears from token {source}. "
                "Raise model.steps or model.attention.pattern_width, or see `sut theory pattern`."
            )
