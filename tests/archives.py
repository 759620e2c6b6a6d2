"""Tiny archives with the names and layouts of the official WMT'14 and CFQ downloads."""

import io
import json
import tarfile
from pathlib import Path
from xml.sax.saxutils import escape

WMT14_CORPORA = {
    "training-parallel-europarl-v7.tgz": "training/europarl-v7.de-en",
    "training-parallel-commoncrawl.tgz": "commoncrawl.de-en",
    "training-parallel-nc-v9.tgz": "training/news-commentary-v9.de-en",
}


def write_wmt14_archives(folder, train, valid, test) -> None:
    """Takes (English, German) pairs as plain text, and deals `train` out to the three corpora."""
    for number, (name, stem) in enumerate(WMT14_CORPORA.items()):
        write_archive(Path(folder, name), _parallel(stem, train[number :: len(WMT14_CORPORA)]))
    sgml = {
        "dev/newstest2014-deen-ref.en.sgm": _sgml("refset", [english for english, _ in test]),
        "dev/newstest2014-deen-src.de.sgm": _sgml("srcset", [german for _, german in test]),
    }
    write_archive(Path(folder, "dev.tgz"), _parallel("dev/newstest2013", valid) | sgml)


def write_cfq_archive(folder, splits) -> Path:
    """Takes raw (question, query) patterns for train, valid and test. MCD1 to 3 are the same."""
    records, indices = [], {}
    for split, field in {"train": "trainIdxs", "valid": "devIdxs", "test": "testIdxs"}.items():
        indices[field] = list(range(len(records), len(records) + len(splits[split])))
        records += [
            {"questionPatternModEntities": question, "sparqlPatternModEntities": query}
            for question, query in splits[split]
        ]
    members = {"cfq/dataset.json": json.dumps(records, indent=2)}
    members |= {f"cfq/splits/mcd{number}.json": json.dumps(indices) for number in (1, 2, 3)}
    return write_archive(Path(folder, "cfq.tar.gz"), members)


def write_archive(path, members) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w:gz") as archive:
        for name, text in members.items():
            content = text.encode()
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return path


def _parallel(stem, pairs):
    return {
        f"{stem}.en": "".join(f"{english}\n" for english, _ in pairs),
        f"{stem}.de": "".join(f"{german}\n" for _, german in pairs),
    }


def _sgml(tag, lines):
    segments = "".join(
        f'<seg id="{number}">{escape(line).replace(chr(34), "&quot;")}</seg>\n'
        for number, line in enumerate(lines, 1)
    )
    return f'<{tag} setid="newstest2014">\n<doc docid="tiny">\n{segments}</doc>\n</{tag}>\n'
