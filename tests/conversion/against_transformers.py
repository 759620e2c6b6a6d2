"""Compares sut with `transformers`. It needs PyTorch and the `lm-eval` extra, so no test runs it.

python -m tests.conversion.against_transformers import HuggingFaceTB/SmolLM2-135M
python -m tests.conversion.against_transformers export RUN
python -m tests.conversion.against_transformers record    # Writes the tests' tiny models again.
"""

import json
import shutil
import sys
import tempfile

import numpy as np
import torch
import transformers
from lm_eval.models.huggingface import HFLM
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

import sut
from sut.cli import main
from sut.inference.continuations import context_length
from sut.inference.harness import HarnessModel
from tests.conversion.support import PROMPTS, TEXT, TINY_MODELS, answers_of, logits_of

SHAPE = {
    "vocab_size": 104,  # More than the tokenizer has.
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 6,
    "max_position_embeddings": 32,
    "rms_norm_eps": 0.01,
    "rope_parameters": {"rope_type": "default", "rope_theta": 50.0},
}
NEW_TOKENS = 12


def their_outputs(name):
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer, longest = transformers.AutoTokenizer.from_pretrained(name), 1024
    ids = tokenizer.encode(TEXT * 32)[: min(longest, model.config.max_position_embeddings)]
    greedy = []
    for prompt in PROMPTS:
        given = tokenizer(prompt, return_tensors="pt")
        whole = model.generate(**given, max_new_tokens=NEW_TOKENS, do_sample=False)[0]
        before = tokenizer.decode(given["input_ids"][0], skip_special_tokens=True)
        greedy.append(tokenizer.decode(whole, skip_special_tokens=True)[len(before) :])
    answers = answers_of(HFLM(model, tokenizer=tokenizer, batch_size=1))
    with torch.no_grad():
        logits = model(torch.tensor([ids])).logits[0].numpy()
    return {"ids": ids, "greedy": greedy, **answers}, logits


def compare(run, name):
    theirs, logits = their_outputs(name)
    model = sut.load(run)
    back_end = HarnessModel(model)
    ours = answers_of(back_end)
    ids = back_end.tok_encode(TEXT * 32)[: len(theirs["ids"])]
    greedy = model.generate(PROMPTS, max_new_tokens=NEW_TOKENS, temperature=0, beam=1)
    differences = {
        "logits": np.abs(logits_of(model, theirs["ids"]) - logits).max(),
        **{x: np.abs(np.subtract(ours[x], theirs[x])).max() for x in ("likelihood", "rolling")},
    }
    same = {
        "ids": ids == theirs["ids"],
        "greedy text": greedy == theirs["greedy"],
        "generation requests": ours["generated"] == theirs["generated"],
    }
    print(f"{len(ids)} tokens, in a context of {context_length(model.config)}")
    for what, difference in differences.items():
        print(f"largest difference in {what}: {difference:.1e}")
    for what, is_same in same.items():
        print(f"{what}: {'the same' if is_same else 'DIFFERENT'}")
    return all(same.values()) and max(differences.values()) < 1e-3


def tiny_tokenizer(adds_start):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(vocab_size=100, show_progress=False)
    tokenizer.train_from_iterator([TEXT, *PROMPTS], trainer)
    tokenizer.add_special_tokens(["<|start|>", "<|end|>"])
    if adds_start:
        start = ("<|start|>", tokenizer.token_to_id("<|start|>"))
        tokenizer.post_processor = processors.TemplateProcessing(
            single="<|start|> $A", special_tokens=[start]
        )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<|start|>", eos_token="<|end|>"
    )


def record():
    llama = transformers.LlamaConfig(**SHAPE, num_hidden_layers=4, mlp_bias=True)
    mistral = transformers.MistralConfig(
        **SHAPE, num_hidden_layers=2, sliding_window=5, tie_word_embeddings=True
    )
    for config, dtype, shard in ((llama, torch.bfloat16, "1GB"), (mistral, torch.float16, "9KB")):
        torch.manual_seed(0)
        tokenizer = tiny_tokenizer(adds_start=config is llama)
        config.bos_token_id, config.eos_token_id = tokenizer.bos_token_id, tokenizer.eos_token_id
        model = transformers.AutoModelForCausalLM.from_config(config)
        for name, weight in model.named_parameters():
            torch.nn.init.normal_(weight, mean=float("norm" in name), std=0.3)
        model.lm_head.weight.data[tokenizer.bos_token_id :] *= 0.1  # So that it writes text.
        shutil.rmtree(folder := TINY_MODELS / config.model_type, ignore_errors=True)
        model.to(dtype).save_pretrained(folder, max_shard_size=shard)
        tokenizer.save_pretrained(folder)
        outputs, logits = their_outputs(folder)
        (folder / "outputs.json").write_text(json.dumps(outputs) + "\n")
        np.save(folder / "logits.npy", logits)
        compact = json.dumps(json.loads((folder / "tokenizer.json").read_bytes()))
        (folder / "tokenizer.json").write_text(compact + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as out:
        match sys.argv[1:]:
            case ["record"]:
                record()
            case ["import", name]:
                sys.exit(main(["import", name, "--out", out]) or not compare(out, name))
            case ["export", run]:
                status = main(["export", run, "--format", "transformers", "--out", out])
                sys.exit(status or not compare(run, out))
            case _:
                sys.exit(__doc__)
