"""Data sets. Batch i depends only on the seed and i, so both norms and a resumed run see the same ones."""

import hashlib
import importlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, Protocol

import numpy as np
import torch
from sklearn.datasets import load_digits
from torch import Tensor
from torch.utils.data import Dataset, Subset, TensorDataset, default_collate

from .cifar import CifarBatches, cifar_folder
from .folders import ClassFolders, check_depths, splits_of
from .settings import UsageError, at_least, briefly, finite

Batch = Sequence[Tensor]
FEWEST_IMAGES = 10
MOST_VALIDATION_WINDOWS = 512


@dataclass
class Data:
    """Items are (image, label), or (tokens, next tokens) if `is_text`."""

    train: Any
    validation: Any
    classes: int
    is_text: bool = False
    digest: str | None = None  # of what was read, where the settings alone do not decide it
    white: float | None = 1.0  # the value of a white pixel; None if the pixels are normalised already
    side: int | None = None  # to which images are enlarged on the device, so that the host has little to copy


class Source(Protocol):
    def load(self) -> Data: ...


class Batches(Dataset[Batch]):
    """The batches of one rank. Ranks take neighbouring slices of one larger batch."""

    def __init__(self, items: Any, size: int, seed: int, rank: int = 0, ranks: int = 1) -> None:
        self.items, self.size, self.seed, self.rank, self.ranks = items, size, seed, rank, ranks

    def __getitem__(self, step: int) -> Batch:
        chosen = np.random.default_rng([self.seed, step]).choice(len(self.items), self.size * self.ranks, replace=False)
        return default_collate([self.items[int(i)] for i in chosen.reshape(self.ranks, -1)[self.rank]])


def _hold_out(items: Any, classes: int, digest: str | None = None) -> Data:
    order = np.random.default_rng(0).permutation(len(items)).tolist()
    return Data(
        Subset(items, order[len(order) // 5 :]), Subset(items, order[: len(order) // 5]), classes, digest=digest
    )


@dataclass
class Digits:
    """The UCI handwritten digits (E. Alpaydin and C. Kaynak), as bundled with scikit-learn."""

    offset: float
    noise: float
    size: int | None = None

    def load(self) -> Data:
        if self.size is not None:
            at_least(1, "data.", self, "size")
        finite("data.", self, "offset", "noise")
        digits = load_digits()
        pixels = digits.images + self.offset + self.noise * np.random.default_rng(0).normal(size=digits.images.shape)
        items = TensorDataset(torch.tensor(pixels).float()[:, None], torch.tensor(digits.target))
        return replace(_hold_out(items, 10), white=16.0, side=self.size)


class _Windows:
    def __init__(self, tokens: Tensor, context: int, stride: int) -> None:
        self.windows = tokens.unfold(0, context + 1, stride)

    def __len__(self) -> int:
        return len(self.windows)

    def __getitem__(self, index: int) -> Batch:
        window = self.windows[index].long()
        return window[:-1], window[1:]


@dataclass
class Text:
    path: str | None
    context: int
    tokenizer: str | None = None

    def _tokens(self, text: str) -> tuple[Tensor, int]:
        """And how many different ones there can be."""
        if self.tokenizer is None:
            return torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8), 256
        try:
            tokenizer = importlib.import_module("transformers").AutoTokenizer.from_pretrained(self.tokenizer)
        except (ImportError, OSError, ValueError) as error:
            raise UsageError(f"data.tokenizer: cannot load {self.tokenizer}: {briefly(error)}") from None
        return torch.tensor(tokenizer.encode(text, add_special_tokens=False, verbose=False)), len(tokenizer)

    def _read(self) -> str:
        if self.path is None:
            return "\n".join(topics[name] for name in sorted(topics))
        try:
            return Path(self.path).expanduser().read_text(encoding="utf-8-sig")
        except FileNotFoundError:
            raise UsageError(f"the text file {self.path} is missing") from None
        except UnicodeDecodeError as error:
            raise UsageError(f"{self.path} is not UTF-8 text (byte {error.start}); save it as UTF-8") from None
        except OSError as error:
            raise UsageError(f"cannot read {self.path}: {error.strerror}") from None

    def load(self) -> Data:
        at_least(1, "data.", self, "context")
        text, needed = self._read(), 10 * (self.context + 1)
        if not text.strip():
            raise UsageError(f"the text file {self.path} is empty")
        if "\0" in text:
            raise UsageError(f"{self.path} is not UTF-8 text (it holds NUL bytes); save it as UTF-8")
        tokens, vocabulary = self._tokens(text)
        if len(tokens) < needed:
            unit = "tokens" if self.tokenizer else "bytes"
            raise UsageError(
                f"the text is too small: {len(tokens)} {unit}, and data.context={self.context} needs {needed}"
            )
        train, validation = tokens.tensor_split([len(tokens) - len(tokens) // 10])
        stride = max(self.context, len(validation) // MOST_VALIDATION_WINDOWS)
        return Data(
            _Windows(train, self.context, 1),
            _Windows(validation, self.context, stride),
            vocabulary,
            True,
            hashlib.sha256(text.encode()).hexdigest(),
        )


@dataclass
class ImageFolder:
    path: str
    size: int

    def load(self) -> Data:
        at_least(1, "data.", self, "size")
        root = Path(self.path).expanduser()
        if not root.is_dir():
            raise UsageError(f"the image folder {root} is missing")
        training, held_out = splits_of(root)
        train = ClassFolders(training, self.size)
        if len(train) < FEWEST_IMAGES:
            raise UsageError(f"{train.root} is too small: {len(train)} images, and at least {FEWEST_IMAGES} are needed")
        if held_out is None:
            check_depths(train)
            return _hold_out(train, len(train.classes), train.digest)
        check_depths(train, validation := ClassFolders(held_out, self.size, train.classes))
        return Data(train, validation, len(train.classes), digest=train.digest + validation.digest)


@dataclass
class Cifar10:
    """CIFAR-10 (Alex Krizhevsky, Vinod Nair and Geoffrey Hinton)."""

    path: str

    def load(self) -> Data:
        folder = cifar_folder(Path(self.path).expanduser())
        return Data(CifarBatches(folder, "data"), CifarBatches(folder, "test"), 10)


class _Random:
    def __init__(self, make: Callable[[torch.Generator], Batch], seeds: range) -> None:
        self.make, self.seeds = make, seeds

    def __len__(self) -> int:
        return len(self.seeds)

    def __getitem__(self, index: int) -> Batch:
        return self.make(torch.Generator().manual_seed(self.seeds[index]))


def _synthetic(make: Callable[[torch.Generator], Batch], classes: int, is_text: bool) -> Data:
    return Data(_Random(make, range(64, 1_000_000)), _Random(make, range(64)), classes, is_text, white=None)


@dataclass
class SyntheticImages:
    size: int
    classes: int

    def _make(self, generator: torch.Generator) -> Batch:
        image = torch.randn(3, self.size, self.size, generator=generator)
        return image, torch.randint(self.classes, (), generator=generator)

    def load(self) -> Data:
        at_least(2, "data.", self, "size", "classes")
        return _synthetic(self._make, self.classes, is_text=False)


@dataclass
class SyntheticTokens:
    context: int
    vocabulary: int

    def _make(self, generator: torch.Generator) -> Batch:
        tokens = torch.randint(self.vocabulary, (self.context + 1,), generator=generator)
        return tokens[:-1], tokens[1:]

    def load(self) -> Data:
        at_least(2, "data.", self, "context", "vocabulary")
        return _synthetic(self._make, self.vocabulary, is_text=True)


SOURCES: dict[str, type[Source]] = {
    "digits": Digits,
    "text": Text,
    "image_folder": ImageFolder,
    "cifar10": Cifar10,
    "synthetic_images": SyntheticImages,
    "synthetic_tokens": SyntheticTokens,
}
