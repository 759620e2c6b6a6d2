"""An answer's text in pieces, each given as soon as nothing can change it."""

from collections.abc import Iterable, Iterator, Sequence

from sut.inference.answers import answer_text
from sut.inference.stops import before_possible_stop
from sut.tasks.codec import Codec


def pieces(
    codec: Codec, prompt: list[int], growing: Iterable[list[int]], stops: Sequence[str]
) -> Iterator[str]:
    """`growing` gives the answer's tokens so far, and last all of them."""
    given, answer = "", list[int]()
    for tokens in growing:
        if len(tokens) > len(answer) and codec.streams:
            # A character that lacks its last bytes is spelled U+FFFD for now.
            text = codec.decode_after(prompt, tokens).rstrip("\ufffd")
            if piece := before_possible_stop(text, stops)[len(given) :]:
                given += piece
                yield piece
        answer = tokens
    if rest := answer_text(codec, prompt, answer, stops)[len(given) :]:
        yield rest
