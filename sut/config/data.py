"""The `data` keys."""

from typing import Annotated, Literal, Self

from pydantic import (
    AfterValidator,
    Field,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from sut.config.choices import Chooses, SectionWithParts
from sut.config.limits import MAX_LENGTH, Length, Seed
from sut.config.section import (
    AbsolutePath,
    Condition,
    DataPath,
    absolute_link,
    absolute_path_or_url,
    option,
)
from sut.system.files import is_remote

DATA_FILE_KEYS = ("path", "train", "valid", "test")
DATA_FOLDER_KEYS = ("cache", "tfds_dir", "archives")
NAMED_SEPARATORS = {"tab": "\t", r"\t": "\t", "space": " "}


def _all_absolute(paths: str) -> str:
    resolved = [absolute_path_or_url(path.strip()) for path in paths.split(",") if path.strip()]
    if not resolved:
        raise ValueError("Give at least one path")
    if any("," in path for path in resolved):
        raise ValueError("Commas separate the paths, so rename the folder that has one in its name")
    return ",".join(resolved)


def _vocabulary_path(name: str) -> str:
    """In Hugging Face's cache, a tokenizer.json is a link to a file with no name or neighbours."""
    if is_remote(name) or not name.lower().endswith(".json"):
        return absolute_path_or_url(name)
    return absolute_link(name)


def _separator(text: str) -> str:
    """White space has names, since the command line strips it."""
    if text not in NAMED_SEPARATORS and (len(text) != 1 or text in '"\r\n\0'):
        raise ValueError("Give one character, or tab or space")
    return text


AbsolutePaths = Annotated[str, AfterValidator(_all_absolute)]
VocabularyPath = Annotated[str, AfterValidator(_vocabulary_path)]
Separator = Annotated[str, AfterValidator(_separator)]
Language = Annotated[str, Field(pattern=r"^[\w-]+$")]


class DataConfig(SectionWithParts):
    """Keys that tasks share. Each task lists those that it reads, and refuses the others."""

    task: Annotated[str, Chooses("task")] = option("logic", eval=False, fine_tune=False)
    path: DataPath | None = option(
        None, "The folder of a built-in task, CFQ's archive, or an automaton.", resume=True
    )
    split: str | None = option(None, "Logic: `A`, `B` or `C`. CFQ: `mcd1` to `mcd3`.", eval=False)
    max_length: PositiveInt = option(512, "Maximum input tokens.", le=MAX_LENGTH, resume=True)
    # Logic and the synthetic tasks.
    notation: Literal["brackets", "prefix", "compact"] = option(
        "brackets", "How logic's formulas are tokenised.", eval=False, fine_tune=False
    )
    generated_pairs: int = option(500_000, "Training examples to draw.", ge=1000, le=10_000_000)
    seed: Seed = option(0, "For generated data, and lookup's functions.")
    generated_tests: PositiveInt | None = option(
        None, "Maximum size of a generated test split. Unset, 1,000 if synthetic.", resume=True
    )
    augment: bool = option(False, "Use the symmetries of logic, CFQ or Sudoku.")
    length: Length = option(16, "Synthetic tasks: the largest size trained on.")
    test_length: Length | None = option(None, "The largest size tested.", resume=True)
    symbols: int = option(
        32,
        "The alphabet of copy, connectivity and lookup.",
        ge=2,
        le=4096,
        eval=False,
        fine_tune=False,
    )
    # The user's own files.
    train: AbsolutePaths | None = option(
        None, "Files, folders or globs, with commas between. Translation adds `.LANG`.", resume=True
    )
    valid: DataPath | None = option(None, "One of those.", resume=True)
    test: DataPath | None = option(None, "One of those.", resume=True)
    valid_fraction: PositiveFloat | None = option(
        None, "The share held out if `data.valid` is unset.", lt=1
    )
    # Tables.
    input_field: str | None = option(None, "A column, or two for a pair. Unset, the first of two.")
    target_field: str | None = option(None, "Unset, the only other column.")
    header: bool | None = option(None, "Whether a table has one. Unset, detected.")
    separator: Separator | None = option(None, "A character, `tab` or `space`. Unset, detected.")
    quoted: bool | None = option(None, "Whether quotation marks enclose cells. Unset, detected.")
    # Running text.
    block_size: Length | None = option(
        None,
        "Read running text, in blocks of this many tokens.",
        eval=False,
        fine_tune=Condition.RUNNING_TEXT,
    )
    text_field: str = option("text", "A document's field in JSONL or Parquet.", min_length=1)
    # Translation.
    source_lang: Language = option("en", eval=False)
    target_lang: Language = option("de", eval=False)
    dataset: Literal["wmt14_translate/de-en"] | None = option(None, "Used without `data.train`.")
    # Any task on text.
    tokenizer: Literal["bpe", "unigram", "word", "char"] | None = option(
        None, "Unset, BPE, or words for CFQ.", eval=False, fine_tune=False
    )
    vocabulary: VocabularyPath | None = option(
        None,
        "A SentencePiece model, or a `tokenizer.json`.",
        eval=False,
        fine_tune=False,
    )
    start_token: str | None = option(
        None,
        "Unset, as in `tokenizer_config.json`, or the end.",
        eval=False,
        fine_tune=False,
    )
    end_token: str | None = option(
        None, "Unset, as in `tokenizer_config.json`.", eval=False, fine_tune=False
    )
    add_start_token: bool = option(
        True, "Whether a prompt of running text follows a start token.", resume=True
    )
    padded_vocabulary_size: PositiveInt | None = option(
        None,
        "Embedding rows, if over a tokenizer's.",
        le=2**24,
        eval=False,
        fine_tune=False,
    )
    vocabulary_size: int = option(
        8000, "At least 300 for SentencePiece.", ge=4, le=2**16, eval=False, fine_tune=False
    )
    vocabulary_pairs: PositiveInt = option(1_000_000, "Maximum pairs to train the vocabulary on.")
    max_train_length: Length = option(256, "Longer training pairs are dropped.")
    max_ratio: float | None = option(None, "Pairs with a greater length ratio are dropped.", ge=1)
    cache: AbsolutePath | None = option(
        None, "For prepared data. Unset, `$XDG_CACHE_HOME/sut` or `~/.cache/sut`.", resume=True
    )
    tfds_dir: AbsolutePath | None = option(
        None, "For TensorFlow Datasets. Unset, in the cache.", resume=True
    )
    archives: AbsolutePath | None = option(
        None, "A folder of official archives, to avoid a download.", resume=True
    )

    @model_validator(mode="after")
    def _room_for_bytes(self) -> Self:
        if self.vocabulary_size < 300 and self.tokenizer not in ("word", "char"):
            raise ValueError(
                f"vocabulary_size={self.vocabulary_size} leaves no room for the 256 bytes. Raise "
                "it to 300 or more, or set data.tokenizer to word or char"
            )
        return self

    @model_validator(mode="after")
    def _prompts_are_running_text(self) -> Self:
        if not (self.add_start_token or self.block_size):
            raise ValueError(
                "add_start_token=false is for running text. Set data.block_size, or set it to true"
            )
        return self
