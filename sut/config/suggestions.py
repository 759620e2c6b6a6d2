"""What a user meant by a key that does not exist. A wrong guess is worse than none."""

import re
from collections.abc import Sequence
from difflib import get_close_matches

_MIN_SIMILARITY = 0.8
# What fairseq, Hugging Face, PyTorch, Lightning, MaxText, nanoGPT and the paper call each key.
# A spelling under two keys is ambiguous, and both are offered.
_SPELLINGS = {
    "train.seed": "seed random_seed rng_seed manual_seed",
    "train.updates": """
        steps num_steps n_steps max_steps train_steps num_train_steps total_steps training_steps
        max_update max_updates num_updates iterations iters max_iters
    """,
    "train.epochs": "num_epochs n_epochs max_epoch max_epochs num_train_epochs",
    "train.init_from": "finetune_from_model restore_file load_model pretrained",
    "train.best_metric": "best_checkpoint_metric metric_for_best_model early_stopping_metric",
    "train.patience": "early_stopping_patience early_stopping",
    "data.valid_fraction": "validation_split val_fraction valid_split",
    "data.block_size": "context_length n_ctx",
    "decode.nbest": "n_best nbest_size num_return_sequences",
    "train.batch_tokens": "max_tokens tokens_per_batch",
    "train.log_every": "log_interval logging_steps log_every_n_steps log_period log_steps",
    "train.validate_every": """
        eval_every eval_interval eval_steps valid_every valid_steps val_every val_check_interval
        validate_interval_updates
    """,
    "train.checkpoint_every": """
        save_every save_steps save_interval save_interval_updates checkpoint_period
        checkpoint_interval save_checkpoint_steps
    """,
    "train.keep_best": "save_top_k keep_best_checkpoints save_total_limit",
    "optimizer.name": "optimizer optimiser optim opt_type",
    "optimizer.learning_rate": "lr peak_lr max_lr base_lr",
    "optimizer.schedule": "scheduler lr_schedule lr_scheduler lr_scheduler_type",
    "optimizer.warmup": "warmup_steps warmup_updates warmup_iters num_warmup_steps",
    "optimizer.beta1": "b1 adam_b1 adam_beta1 betas adam_betas",
    "optimizer.beta2": "b2 adam_b2 adam_beta2 betas adam_betas",
    "optimizer.epsilon": "eps adam_eps adam_epsilon",
    "optimizer.weight_decay": "wd",
    "optimizer.clip_norm": """
        clip grad_clip gradient_clip max_grad_norm clip_grad_norm gradient_clip_val
    """,
    "model.width": "dim d_model model_dim hidden_size hidden_dim n_embd embed_dim emb_dim",
    "model.steps": "steps num_steps n_steps max_steps depth layers n_layer n_layers num_layers",
    "model.prelude": "opening",
    "model.coda": "closing",
    "model.dropout": "dropout_rate",
    "model.dtype": "precision bf16 torch_dtype",
    "model.remat": "gradient_checkpointing checkpoint_activations",
    "model.attention.heads": "nhead n_head n_heads num_heads attention_heads num_attention_heads",
    "model.attention.head_dim": "d_head d_kv head_size",
    "model.attention.experts": "num_experts n_experts",
    "model.attention.top_k": "k topk",
    "model.feed_forward.hidden": "d_ff ffn_dim mlp_dim dim_feedforward intermediate_size",
    "model.feed_forward.experts": "num_experts n_experts num_local_experts",
    "model.feed_forward.top_k": "k topk num_experts_per_tok",
    "data.vocabulary_size": "vocab_size",
    "data.max_length": "max_len seq_len max_seq_len max_seq_length",
    "data.source_lang": "src_lang",
    "data.target_lang": "tgt_lang trg_lang",
    "data.train": "trainpref train_file",
    "data.valid": "val dev validation validpref validation_file",
    "data.test": "testpref test_file",
    "decode.beam": "beams num_beams beam_size beam_width",
    "decode.length_penalty": "lenpen",
    "decode.length_ratio": "max_len_a",
    "decode.length_extra": "max_len_b",
}
# These have no key with the same unit, so their value cannot simply move.
_NO_EQUIVALENT = {
    "Batches are measured in tokens: set train.batch_tokens, or eval.batch_tokens.": """
        batch batch_size bs train_batch_size eval_batch_size per_device_train_batch_size
        per_device_batch_size max_sentences
    """,
    "To add up gradients, set train.microbatch_tokens below train.batch_tokens.": """
        update_freq gradient_accumulation_steps accumulate_grad_batches micro_batch_size
    """,
    "The folder of a run is given by --out.": "out out_dir output_dir save_dir workdir",
}
# For a key in one of these sections, or with one of these names, no other section is suggested.
_NARROW_SECTIONS = ("decode", "eval")
_VAGUE = ("name", "data", "expert", "path", "checkpoint", "split")
_SECTIONS = {
    "train": "training trainer",
    "optimizer": "optimiser optim opt optimization",
    "data": "dataset",
    "decode": "decoding generation generate",
    "eval": "evaluation",
}


def suggestion(key: str, keys: Sequence[str]) -> str:
    """One sentence for a `key` that is not among `keys`."""
    section, _, name = re.sub(r"[-\s]", "_", key.lower()[:100]).lstrip("+_").rpartition(".")
    section = _known_section(section, keys)
    if guesses := _guesses(section, name, keys):
        return f"Did you mean {' or '.join(guesses)}?"
    for sentence, spellings in _NO_EQUIVALENT.items():
        if name in spellings.split():
            return sentence
    for parent in (_known_section(f"{section}.{name}".lstrip("."), keys), section):
        if inside := _children(parent, keys) if parent else []:
            return f"The keys under {parent} are: {', '.join(inside)}."
    return f"A key begins with one of: {', '.join(_children('', keys))}."


def _guesses(section: str, name: str, keys: Sequence[str]) -> list[str]:
    def of_the_section(found: list[str]) -> list[str]:
        return [key for key in found if section and key.startswith(f"{section}.")]

    foreign = [key for key, words in _SPELLINGS.items() if name in words.split() and key in keys]
    same = [key for key in keys if _name(key) == name]
    if found := of_the_section(same) or of_the_section(foreign):
        return found
    if any(name in spellings.split() for spellings in _NO_EQUIVALENT.values()):
        return []
    inside = of_the_section(list(keys))
    if name in _VAGUE or section in _NARROW_SECTIONS or "." in section:
        return _typos(name, inside)
    # Under a wrong section, `log_steps` or `seed` still has the meaning that toolkits give it.
    return foreign or same or _typos(name, inside or keys)


def _typos(name: str, nearby: Sequence[str]) -> list[str]:
    close = get_close_matches(name, {_name(key) for key in nearby}, 1, _MIN_SIMILARITY)
    # A word more or less, as in `min_learning_rate`, is another setting and not a typo.
    typos = [x for x in close if abs(len(x) - len(name)) <= 2 and name[:1] == x[:1]]
    return [key for key in nearby if _name(key) in typos]


def _known_section(section: str, keys: Sequence[str]) -> str:
    """The section that the user meant, or else the one given."""
    for known, spellings in _SECTIONS.items():
        if section in spellings.split():
            return known
    sections = {key.rpartition(".")[0] for key in keys}
    # `model.attention.x` is very like `model.attention`, but is no typo of it.
    alike = [known for known in sections if known.count(".") == section.count(".")]
    return next(iter(get_close_matches(section, alike, 1, _MIN_SIMILARITY)), section)


def _children(section: str, keys: Sequence[str]) -> list[str]:
    prefix = f"{section}.".lstrip(".")
    inside = (key.removeprefix(prefix) for key in keys if key.startswith(prefix))
    return list(dict.fromkeys(key.partition(".")[0] for key in inside))


def _name(key: str) -> str:
    return key.rpartition(".")[2]
