"""CIFAR-10, read without torchvision: it pins torch, so installing it could replace the user's."""

import hashlib
import pickle
import shutil
import tarfile
import urllib.request
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from .settings import UsageError

CIFAR_URL = "https://www.cs.toronto.edu/~kriz/cifar-10-python.tar.gz"
CIFAR_FOLDER = "cifar-10-batches-py"
CIFAR_MD5 = {
    "data_batch_1": "c99cafc152244af753f735de768cd75f",
    "data_batch_2": "d4bba439e000b95fd0a9bffe97cbabec",
    "data_batch_3": "54ebc095f3ab1f0389bbae665268c751",
    "data_batch_4": "634d18415352ddfa80567beed471001a",
    "data_batch_5": "482c414d41f54cd18b22e5b47cb7c3cb",
    "test_batch": "40351d587109b95175f43aff81a1287e",
}


def _is_intact(folder: Path) -> bool:
    return all(
        (folder / name).is_file()
        and hashlib.md5((folder / name).read_bytes(), usedforsecurity=False).hexdigest() == md5
        for name, md5 in CIFAR_MD5.items()
    )


def _unpack_cifar(archive: Path, folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    with tarfile.open(archive) as members:
        for name in CIFAR_MD5:
            if (member := members.extractfile(f"{CIFAR_FOLDER}/{name}")) is not None:
                with (folder / name).open("wb") as file:
                    shutil.copyfileobj(member, file)


def cifar_folder(root: Path) -> Path:
    """The folder of verified batches, in the place where torchvision keeps them too."""
    folder, archive = root / CIFAR_FOLDER, root / "cifar-10-python.tar.gz"
    if _is_intact(folder):
        return folder
    try:
        if not archive.exists():
            root.mkdir(parents=True, exist_ok=True)
            urllib.request.urlretrieve(CIFAR_URL, draft := archive.with_suffix(".part"))
            draft.replace(archive)
    except OSError as error:
        raise UsageError(f"CIFAR-10 is missing from {root}, and the download failed: {error}") from None
    try:
        _unpack_cifar(archive, folder)
    except (OSError, EOFError, KeyError, tarfile.TarError) as error:
        raise UsageError(f"cannot unpack {archive}: {error}; delete it to download it again") from None
    if not _is_intact(folder):
        raise UsageError(f"{archive} is damaged, or is not CIFAR-10; delete it to download it again")
    return folder


class CifarBatches:
    def __init__(self, folder: Path, prefix: str) -> None:
        names = [name for name in CIFAR_MD5 if name.startswith(prefix)]
        batches = [pickle.loads((folder / name).read_bytes(), encoding="latin1") for name in names]
        self.pixels = torch.from_numpy(np.concatenate([batch["data"] for batch in batches])).view(-1, 3, 32, 32)
        self.labels = [label for batch in batches for label in batch["labels"]]

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return self.pixels[index] / 255, self.labels[index]
