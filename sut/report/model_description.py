"""A run's model and halting rule in words."""

from typing import NamedTuple

from sut.report.summary import Run


class RuleWords(NamedTuple):
    quantity: str  # What a trace's `remaining` is.
    explanation: str


_HALTS = "It halts once less than 1 − threshold is left."
_RULES = {
    "stick-breaking": RuleWords(
        "remaining mass",
        f"A token starts with a mass of 1, and each step takes a share of what remains. {_HALTS}",
    ),
    "act": RuleWords(
        "remaining mass",
        "Under adaptive computation time, a token starts with a mass of 1, and each step subtracts "
        f"from it. {_HALTS}",
    ),
    "ponder": RuleWords(
        "remaining mass",
        "Under PonderNet, a token's mass is the chance that it has not yet halted, and its "
        f"likeliest step gives its output. {_HALTS}",
    ),
    "confidence": RuleWords(
        "chance of being wrong",
        "A cell shows the chance that the token's answer is wrong, as the model judged it at the "
        "step before. The token halts once that is less than 1 − threshold.",
    ),
    "convergence": RuleWords(
        "relative movement",
        "A cell shows how far the step before moved the token's state, as a share of its norm, up "
        "to 1. The token halts once that is less than 1 − threshold.",
    ),
}
# The paper's choice for each key, and words for any other.
_CHOICES = {
    "model.block": ("standard", "the {} block"),
    "model.attention.sublayer": ("standard", "the {} attention sublayer"),
    "model.feed_forward.sublayer": ("standard", "the {} feed-forward sublayer"),
    "model.pair_encoder": ("joint", "a {} encoder"),
    "model.attention.positions": ("relative", "{} positions"),
    "model.attention.normaliser": ("softmax", "{} attention"),
    "model.attention.router": ("mlp", "a {} attention router"),
    "model.feed_forward.router": ("mlp", "a {} feed-forward router"),
    "model.gate": ("none", "the {} gate"),
    "model.injection": ("none", "input injection"),
    "model.step_embedding": ("none", "a {} step embedding"),
    "train.depth": ("fixed", "{} depths in training"),
}
_OWN_WORDS = {
    ("model.attention.positions", "geometric"): "geometric attention",
    ("model.attention.positions", "none"): "no relative positions",
    ("model.gate", "copy-gate"): "a copy gate",
}
_EXTRA_LOSSES = {"crossed-pairs": "crossed pairs in training"}


def rule_words(run: Run) -> RuleWords:
    if not run["halting"]:
        return RuleWords("", "Halting is off, so there is no threshold to trade.")
    name = run["config"]["model.halting_rule"]
    own = f"The halting rule, {name}, gives each token a remaining value at each step. {_HALTS}"
    return _RULES.get(name, RuleWords("remaining value", own))


def departures(run: Run) -> str:
    """From the paper's model, and from what it is taught."""
    config = run["config"]
    rule, extra = config["model.halting_rule"], config["loss.extra"]
    layers = (config[f"model.{key}"] for key in ("prelude", "coda"))
    found = {
        "a separate block for each step": not config["model.tied"],
        "no experts": not run["routers"],
        "no halting": not run["halting"],
        f"the {rule} halting rule": run["halting"] and rule != "stick-breaking",
        "hints in training": config["loss.hint_weight"],
        "a compact notation": config.get("data.notation") == "compact",
        "no ACT loss": run["halting"] and not config["loss.act_weight"],
        "no MIM loss": run["routers"] and not config["loss.mim_weight"],
        **{_EXTRA_LOSSES.get(name, f"the {name} loss"): True for name in extra},
        "blocks outside the loop": any(layers),
        "several blocks in a step": config["model.group"] > 1,
        "adapters for each step": config["model.adapter_rank"],
        "a state carried between updates": config["train.segment_steps"],
        "shared experts": config["model.feed_forward.shared_experts"],
        "steps that grow with the length": config["model.log_steps"],
    }
    for key, (papers, words) in _CHOICES.items():
        is_used = run["routers"] or not key.endswith(".router")
        if config[key] != papers and is_used:
            found[_OWN_WORDS.get((key, config[key])) or words.format(config[key])] = True
    if config["model.attention.pattern"] != "dense":  # Its value may be a whole mask.
        found["a sparse attention pattern"] = True
    named = [words for words, applies in found.items() if applies]
    return " and ".join(filter(None, [", ".join(named[:-1]), *named[-1:]]))
