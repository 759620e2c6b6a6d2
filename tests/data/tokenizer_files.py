"""Tiny files in the format of `tokenizers`, shaped like those of real models."""

import json

END, START = "<|end|>", "<|start|>"
_MERGES = ["o n", "on e", "t w", "tw o", "_ one", "_ two"]


def _byte_characters():
    """GPT-2 gives each byte a character that prints."""
    kept = [*range(33, 127), *range(161, 173), *range(174, 256)]
    return [chr(n) for n in (*kept, *range(256, 512 - len(kept)))]


def _bpe(alphabet, space, **options):
    merges = [merge.replace("_", space).split() for merge in _MERGES]
    tokens = [*alphabet, *map("".join, merges)]
    vocabulary = {token: n for n, token in enumerate(tokens)}
    return {"type": "BPE", "vocab": vocabulary, "merges": merges, **options}


def like_gpt(spare=0):
    level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    alphabet = [*(f"spare{n}" for n in range(spare)), *_byte_characters()]
    return {"model": _bpe(alphabet, "Ġ"), "pre_tokenizer": level, "decoder": level}


def like_llama():
    """It puts a space before a text, and spells in bytes what it lacks."""
    alphabet = ["<unk>", *(f"<0x{n:02X}>" for n in range(256)), *"▁onetw"]
    normalizers = [{"type": "Prepend", "prepend": "▁"}, _replace(" ", "▁")]
    strip = {"type": "Strip", "content": " ", "start": 1, "stop": 0}
    decoders = [_replace("▁", " "), {"type": "ByteFallback"}, {"type": "Fuse"}, strip]
    return {
        "model": _bpe(alphabet, "▁", byte_fallback=True, unk_token="<unk>"),
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "decoder": {"type": "Sequence", "decoders": decoders},
    }


def like_t5():
    """The end token is one of the model's own pieces."""
    pieces = ["<unk>", END, "one", *map(chr, range(32, 127)), "\n"]
    model = {"type": "Unigram", "unk_id": 0, "vocab": [[piece, -1.0] for piece in pieces]}
    return {"model": model, "decoder": {"type": "Fuse"}}


def _replace(old, new):
    return {"type": "Replace", "pattern": {"String": old}, "content": new}


def save(folder, spec, **settings):
    """With a truncation and a padding, which are not to be used."""
    pieces = [x if isinstance(x, str) else x[0] for x in spec["model"]["vocab"]]
    pieces += [x for x in (END, START) if x not in pieces]
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    added = [{"id": pieces.index(x), "content": x, "special": True, **flags} for x in (END, START)]
    truncation = {"direction": "Right", "max_length": 2, "strategy": "LongestFirst", "stride": 0}
    padding = {"strategy": {"Fixed": 9}, "direction": "Right", "pad_to_multiple_of": None}
    padding |= {"pad_id": 0, "pad_type_id": 0, "pad_token": "!"}
    whole = {"version": "1.0", "added_tokens": added, "truncation": truncation, "padding": padding}
    whole |= dict.fromkeys(("normalizer", "pre_tokenizer", "post_processor"))
    folder.mkdir(exist_ok=True)
    (folder / "tokenizer.json").write_text(json.dumps(whole | spec))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": END} | settings))
    return folder / "tokenizer.json"
