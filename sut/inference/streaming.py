"""An answer's text in pieces, each given as soon as nothing can change it."""

from collections.abc import Iterable, Iterator, Sequence

from sut.inference.stops import before_possible_stop, before_stop
from sut.tasks.codec import Codec


def pieces(
    codec: Codec, prompt: list[int], growing: Iterable[list[int]], stops: Sequence[str]
) -> Iterator[str]:
    """`growing` gives the answer's tokens so far, and last all of them."""
    given, text, count = "", "", 0
    for tokens in growing:
        if len(tokens) == count:
            continue
        text, count = codec.decode_after(prompt, tokens), len(tokens)
        # A character that lacks its last bytes is spelled U+FFFD for now.
        certain = before_possible_stop(text.rstrip("\ufffd"), stops) if codec.streams else ""
        if len(certain) > len(given):
            yield certain[len(given) :]
            given = certain
    if rest := before_stop(text, stops)[len(given) :]:
        yield rest
