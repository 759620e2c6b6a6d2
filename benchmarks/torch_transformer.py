"""The baseline in PyTorch: an update of the untied Transformer, as fast as plain PyTorch makes it.

It has `torch.compile`, bfloat16 autocast, fused attention, merged projections, a padded vocabulary
and fused Adam, and a GPU replays the whole update as one CUDA graph. Unlike ours, it masks no
padding and logs nothing.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from sut.config import Config, ModelConfig

VOCABULARY_MULTIPLE = 128


class Attention(nn.Module):
    def __init__(self, config: ModelConfig, causal: bool = False, cross: bool = False) -> None:
        super().__init__()
        self.heads, self.rate, self.causal = config.attention.heads, config.dropout, causal
        inner = self.heads * config.attention.head_dim
        self.own = nn.Linear(config.width, inner if cross else 3 * inner, bias=False)
        self.source = nn.Linear(config.width, 2 * inner, bias=False) if cross else None
        self.out = nn.Linear(inner, config.width, bias=False)

    def forward(self, x: Tensor, source: Tensor | None) -> Tensor:
        if self.source:
            parts = (self.own(x), *self.source(source).chunk(2, -1))
        else:
            parts = self.own(x).chunk(3, -1)
        q, k, v = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in parts)
        y = functional.scaled_dot_product_attention(
            q, k, v, dropout_p=self.rate, is_causal=self.causal
        )
        return self.out(y.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, config: ModelConfig, decodes: bool) -> None:
        super().__init__()
        width, hidden = config.width, config.feed_forward.hidden
        cross = [Attention(config, cross=True)] if decodes else []
        self.attentions = nn.ModuleList([Attention(config, causal=decodes), *cross])
        self.dropout = nn.Dropout(config.dropout)
        self.feed_forward = nn.Sequential(
            nn.Linear(width, hidden), nn.GELU(), self.dropout, nn.Linear(hidden, width)
        )
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(2 + decodes))

    def forward(self, h: Tensor, source: Tensor | None) -> Tensor:
        for attention, norm in zip(self.attentions, self.norms, strict=False):
            h = norm(h + self.dropout(attention(h, source)))
        return self.norms[-1](h + self.dropout(self.feed_forward(h)))


class Transformer(nn.Module):
    def __init__(self, config: Config, words: int, length: int) -> None:
        super().__init__()
        model, self.smoothing = config.model, config.loss.label_smoothing
        self.embedding = nn.Embedding(words + -words % VOCABULARY_MULTIPLE, model.width)
        nn.init.normal_(self.embedding.weight, std=model.width**-0.5)
        self.encoder = nn.ModuleList(Block(model, decodes=False) for _ in range(model.steps))
        self.decoder = nn.ModuleList(Block(model, decodes=True) for _ in range(model.steps))
        self.dropout = nn.Dropout(model.dropout)
        rates = 10000 ** -(torch.arange(0, model.width, 2) / model.width)
        angles = torch.outer(torch.arange(length), rates)
        self.positions = nn.Buffer(torch.cat([angles.sin(), angles.cos()], -1))

    def forward(self, source: Tensor, target: Tensor) -> Tensor:
        """The loss."""
        encoded, h = self.embed(source), self.embed(target.roll(1, 1))
        for block in self.encoder:
            encoded = block(encoded, None)
        for block in self.decoder:
            h = block(h, encoded)
        logits = functional.linear(h, self.embedding.weight).flatten(0, 1)
        return functional.cross_entropy(logits, target.flatten(), label_smoothing=self.smoothing)

    def embed(self, ids: Tensor) -> Tensor:
        scale = self.embedding.embedding_dim**0.5
        return self.dropout(self.embedding(ids) * scale + self.positions)


def updates(config: Config, words: int, batch: tuple[int, int]) -> Callable[[int], float]:
    """A function that takes so many updates, waits for them, and gives the last loss."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model, settings = Transformer(config, words, batch[1]).to(device), config.optimizer
    optimizer = torch.optim.Adam(
        model.parameters(),
        settings.learning_rate / settings.warmup,
        (settings.beta1, settings.beta2),
        settings.epsilon,
        fused=True,
        capturable=device == "cuda",
    )
    compiled = torch.compile(model, fullgraph=True, dynamic=False)
    source, target = torch.randint(words, (2, *batch), device=device)
    last_loss = torch.zeros((), device=device)

    def update() -> None:
        optimizer.zero_grad()
        with torch.autocast(device, torch.bfloat16, enabled=config.model.dtype == "bfloat16"):
            loss = compiled(source, target)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), settings.clip_norm or torch.inf)
        optimizer.step()
        last_loss.copy_(loss.detach())

    replay = _as_graph(update) if device == "cuda" else update

    def run(count: int) -> float:
        for _ in range(count):
            replay()
        return last_loss.item()

    return run


def _as_graph(update: Callable[[], None]) -> Callable[[], None]:
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):  # Compiling and first allocations cannot be captured.
        for _ in range(3):
            update()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph, stream=stream):
        update()
    return lambda _keeps_the_tensors=update: graph.replay()  # type: ignore[misc]
