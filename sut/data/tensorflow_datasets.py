"""WMT'14 and CFQ as text, through the builders of TensorFlow Datasets (TFDS)."""

import html
import io
import logging
import os
import re
import sys
from collections.abc import Iterator
from contextlib import ExitStack, redirect_stdout, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

from sut.errors import UserError

WMT = "wmt14_translate/de-en"
NEWS_SETS = {"validation": ("newstest2013", 3000), "test": ("newstest2014", 3003)}
KEYS_FILE = "news_keys.txt"
# Narrower than html.unescape, which would also rewrite the plain text "cut&copy".
ENTITY = re.compile(r"&(amp|lt|gt|quot|apos|#[0-9]+|#x[0-9a-fA-F]+);")


def read_split(
    name: str, split: str, folder: Path, archives: Path | None
) -> Iterator[dict[str, str]]:
    """Builds the dataset if need be. WMT's `valid` and `test` keep their official order."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")  # It announces itself at any log level.
    try:
        import tensorflow as tf
        import tensorflow_datasets as tfds
    except ImportError as error:
        raise UserError(
            f'{name} needs TensorFlow Datasets ({error}). Install it with `pip install ".[tfds]"`.'
        ) from error
    with suppress(RuntimeError):  # Too late if the caller has already used TensorFlow.
        tf.config.set_visible_devices([], "GPU")
    tfds.core.utils.gcs_utils._is_gcs_disabled = True
    tfds.display_progress_bar(sys.stderr.isatty())

    folder = folder.absolute()
    split = "validation" if split == "valid" else split
    try:
        if not (folder / "dataset_info.json").exists():
            # Unlike tfds.builder, this never falls back on the community register.
            dataset, config = name.split("/")
            builder_class = tfds.core.registered.imported_builder_cls(dataset)
            builder = builder_class(data_dir=folder, config=config)
            folder = Path(builder.data_dir)
            if not folder.exists():
                _build(builder, archives)
        info = tfds.builder_from_directory(folder).info
    except (OSError, ValueError) as error:
        raise UserError(f"cannot read {folder}: {error}. Build {name} in a new folder.") from error
    if not info.full_name.startswith(f"{name}/"):
        raise UserError(f"{folder} holds {info.full_name}, not {name}. Choose another folder.")
    examples = _stream(info, split)
    if name != WMT or split == "train":
        return examples
    ordered = _unshuffle(list(examples), info, split)
    # Only the test set comes from SGML. In the others, an entity is part of the text.
    return map(_unescape, ordered) if split == "test" else iter(ordered)


def _build(builder: Any, archives: Path | None) -> None:
    from tensorflow_datasets.core.download import DownloadConfig, checksums

    files = {url: url.rpartition("/")[2] for url in _urls(builder)}
    advice = (
        f"Put the official {', '.join(files.values())} in a folder and set data.archives to it."
    )
    if archives and (missing := [f for f in files.values() if not (archives / f).is_file()]):
        raise UserError(f"{archives} lacks {', '.join(missing)}. Add the official archives to it.")
    generate, news_keys = builder._generate_examples, []

    def record_keys(**options: Any) -> Iterator[tuple[Any, Any]]:
        for key, example in generate(**options):
            if str(key).startswith("newstest"):
                news_keys.append(key)
            yield key, example

    builder._generate_examples = record_keys
    try:
        with ExitStack() as stack, redirect_stdout(io.StringIO()):
            if archives:
                # The user chose these files, so one that differs gets a warning, not a refusal.
                found = {url: checksums.compute_url_info(archives / f) for url, f in files.items()}
                if odd := [f for url, f in files.items() if found[url] != builder.url_infos[url]]:
                    logging.getLogger(__name__).warning(
                        f"The checksum of {', '.join(odd)} in {archives} is not the official one, "
                        "so scores may not be comparable with published ones."
                    )
                stack.enter_context(patch.object(type(builder), "url_infos", found))
                stack.enter_context(patch.dict(checksums.get_all_url_infos()))  # TFDS edits it.
            # Unpacked files take gigabytes, and TFDS would reuse them for a replaced archive.
            builder.data_dir_root.mkdir(parents=True, exist_ok=True)
            unpacked = stack.enter_context(TemporaryDirectory(dir=builder.data_dir_root))
            config = DownloadConfig(unpacked, manual_dir=archives, try_download_gcs=False)
            builder.download_and_prepare(download_config=config)
    except Exception as error:  # Dead links and damaged archives come as many types.
        action = f"build {builder.name} from {archives}" if archives else f"download {builder.name}"
        raise UserError(f"cannot {action} ({type(error).__name__}: {error}). {advice}") from error
    if news_keys:
        Path(builder.data_dir, KEYS_FILE).write_text("\n".join(news_keys))


def _urls(builder: Any) -> list[str]:
    if builder.name == "cfq":
        return list(builder.url_infos)
    from tensorflow_datasets.translate.wmt import DATASET_MAP

    # WMT's list of checksums also names archives that only other languages need.
    parts = [DATASET_MAP[part] for split in builder.subsets.values() for part in split]
    return [url for part in parts for url in part.get_url("de")]


def _stream(info: Any, split: str) -> Iterator[dict[str, str]]:
    import tensorflow as tf

    # as_dataset would interleave the shards, and parse one example at a time.
    fields = {field: tf.io.FixedLenFeature([], tf.string) for field in info.features}
    try:
        for records in tf.data.TFRecordDataset(
            [str(path) for path in info.splits[split].filepaths]
        ).batch(4096):
            columns = tf.io.parse_example(records, fields)
            for row in zip(*(column.numpy() for column in columns.values()), strict=True):
                yield dict(zip(columns, map(bytes.decode, row), strict=True))
    except tf.errors.OpError as error:
        raise UserError(
            f"{info.data_dir} does not hold intact TFRecord files. Build it in a new folder."
        ) from error


def _unshuffle(examples: list[dict[str, str]], info: Any, split: str) -> list[dict[str, str]]:
    """TFDS sorts by a hash of each example's key, salted with the split, and stores neither."""
    from tensorflow_datasets.core.hashing import Hasher

    # Pairs with an empty side are dropped, which leaves gaps in the keys. So the keys are known
    # only if they were recorded, or if every line of the official set is there.
    news_set, lines = NEWS_SETS[split]
    keys = [f"{news_set}/0/{line}" for line in range(lines)]
    if (recorded := Path(info.data_dir, KEYS_FILE)).exists():
        keys = [key for key in recorded.read_text().split() if key.startswith(news_set)]
    if len(keys) != len(examples) or info.disable_shuffling or info.as_proto.nondeterministic_order:
        raise UserError(
            f"cannot restore the order of {news_set} in {info.data_dir}: it is not a standard "
            f"build of {len(keys):,} pairs. Build it in a new folder."
        )
    by_key = dict(zip(sorted(keys, key=Hasher(split).hash_key), examples, strict=True))
    return [by_key[key] for key in keys]


def _unescape(example: dict[str, str]) -> dict[str, str]:
    return {
        language: ENTITY.sub(lambda entity: html.unescape(entity[0]), text)
        for language, text in example.items()
    }
