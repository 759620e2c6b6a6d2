"""A language model as a back end of EleutherAI's harness. It reads requests as `hf` there does."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text

from sut.config import DecodeConfig
from sut.config.files import load_config
from sut.config.limits import MAX_STOP_BYTES
from sut.errors import UserError, quote
from sut.inference.continuations import ContinuationScorer, Pair, context_length
from sut.inference.likelihood import Likelihoods
from sut.inference.prediction import predictions
from sut.inference.trained import TrainedModel
from sut.system.progress import progress
from sut.tasks.language_model import LanguageModelTask


class HarnessModel(TemplateLM):
    def __init__(self, model: TrainedModel) -> None:
        super().__init__()
        if not isinstance(model.task, LanguageModelTask):
            raise UserError(
                f"data.task={model.config.data.task} is no language model, which the harness "
                "needs. Score it with `sut eval`."
            )
        self._model, self._task, self._scorer = model, model.task, ContinuationScorer(model)
        self._steps = self._tokens = 0

    @property
    def mean_depth(self) -> float | None:
        """Over every token that has been read or written."""
        return self._steps / self._tokens if self._tokens else None

    @property
    def eot_token_id(self) -> int | None:
        return self._task.symbols.end

    @property
    def prefix_token_id(self) -> int:
        return self._task.symbols.start

    def tok_encode(
        self, string: str, add_special_tokens: bool | None = None, **_: Any
    ) -> list[int]:
        """Of any length, since a long text is cut or read in windows."""
        vocabulary, start = self._task.vocabulary, [self.prefix_token_id]
        if self._task.block_size:
            ids = vocabulary.encode_prompt(string)
        else:
            ids = vocabulary.encode([string])[0][:-1]
        is_added = add_special_tokens is not False and self._model.config.data.add_start_token
        return start + ids if is_added and ids[:1] != start else ids

    def _loglikelihood_tokens(
        self, requests: list[tuple[tuple[str, str], list[int], list[int]]], **_: Any
    ) -> list[tuple[float, bool]]:
        # A continuation that merged into the context's last token would otherwise be certain.
        pairs = [
            (context or [self.prefix_token_id], continuation or self.tok_encode(text, False))
            for (_, text), context, continuation in requests
        ]
        found = self._score(pairs)
        return list(zip(found.log_probability.tolist(), found.exact.tolist(), strict=True))

    def loglikelihood_rolling(self, requests: list[Instance], **_: Any) -> list[float]:
        pairs = [([self.prefix_token_id], self.tok_encode(x.args[0])) for x in requests]
        return self._score(pairs).log_probability.tolist()

    def generate_until(self, requests: list[Instance], **_: Any) -> list[str]:
        settings = [normalize_gen_kwargs(request.args[1]) for request in requests]
        alike, outputs = defaultdict(list), [""] * len(requests)
        for place, given in enumerate(settings):
            alike[self._decode_config(given)].append(place)
        for decode, places in alike.items():
            texts = self._generate([requests[place].args[0] for place in places], decode)
            for place, text in zip(places, texts, strict=True):
                outputs[place] = postprocess_generated_text(text, settings[place]["until"], None)
        return outputs

    def _score(self, pairs: Sequence[Pair]) -> Likelihoods:
        found = self._scorer(pairs)
        self._steps += int(found.steps.sum())
        self._tokens += int(found.tokens.sum())
        return found

    def _decode_config(self, given: dict[str, Any]) -> DecodeConfig:
        """Greedy, unless the task says otherwise. Of the model's own keys, only the seed counts."""
        given = dict(given)
        temperature, samples = given.pop("temperature", 1.0), given.pop("do_sample")
        settings = dict(DecodeConfig(seed=self._model.config.decode.seed)) | {
            "temperature": temperature if samples else 0,
            "max_new_tokens": given.pop("max_gen_toks"),
            "beam": given.pop("num_beams", 1),
            "top_k": given.pop("top_k", None) or None,
            "top_p": given.pop("top_p", 1.0),
        }
        until = [x for x in given.pop("until", ()) if x]
        if len("".join(until).encode()) <= MAX_STOP_BYTES:  # Otherwise the text is only cut after.
            settings["stop"] = until
        for key in given:
            raise UserError(f"sut lacks {quote(key)}. Remove it from the task's generation_kwargs.")
        return load_config(self._model.config, {"decode": settings}).decode

    def _generate(self, prompts: Sequence[str], decode: DecodeConfig) -> list[str]:
        model, context = self._model, context_length(self._model.config)
        # If the answer alone would fill the context, the model's window slides along it.
        room = max(context - (decode.max_new_tokens or 0), 0) or context
        ids = [self.tok_encode(x)[-room:] or [self.prefix_token_id] for x in prompts]
        batches = []
        with progress("generating", len(ids)) as advance:
            for batch in model.answer(ids, decode=decode):
                batches.append(batch)
                self._steps += int(batch.depths["decoder"].sum())
                self._tokens += int((batch.depths["decoder"] > 0).sum())
                advance(len(batch.members))
        return [prediction.output for prediction in predictions(model.task, ids, batches)]
