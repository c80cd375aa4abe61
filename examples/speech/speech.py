"""Speech recognition with CTC, on batches that hold a budget of frames.

    isotrain train --config-dir conf experiment=speech

The training set gives its own batches: many short utterances, or a few long ones.
"""

import itertools
import random

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

PHONES, BANDS, BLANK = 12, 20, 0


class Utterances(torch.utils.data.Dataset):
    """Each phone is a spectrum that is held for a few noisy frames, before a short pause."""

    def __init__(self, count: int, frames: int, seed: int) -> None:
        rng, self.frames = random.Random(seed), frames
        self.spectra = torch.randn(1 + PHONES, BANDS, generator=torch.Generator().manual_seed(0))
        self.texts = [rng.choices(range(1, 1 + PHONES), k=rng.randint(2, 25)) for _ in range(count)]
        self.sounds = [
            [sound for phone in text for sound in [phone] * rng.randint(2, 5) + [BLANK]]
            for text in self.texts
        ]
        self.lengths = [len(sounds) for sounds in self.sounds]

    def __len__(self) -> int:
        return len(self.texts)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        audio = self.spectra[self.sounds[index]]
        return audio + torch.randn_like(audio), torch.tensor(self.texts[index])

    def batches(self, epoch: int, seed: int) -> list[list[int]]:
        """Utterances of about one length share a batch, and the batches come in random order."""
        rng = random.Random(f"{seed} {epoch}")
        noisy = [length * rng.uniform(0.8, 1.2) for length in self.lengths]
        batches: list[list[int]] = [[]]
        for index in sorted(range(len(self)), key=noisy.__getitem__):
            batch = [*batches[-1], index]
            if batches[-1] and len(batch) * max(self.lengths[i] for i in batch) > self.frames:
                batches.append([])
            batches[-1].append(index)
        return rng.sample(batches, len(batches))

    def collate(self, samples: list[tuple[Tensor, Tensor]]) -> dict[str, Tensor]:
        audios, texts = zip(*samples, strict=True)
        return {
            "audio": pad_sequence(list(audios), batch_first=True),
            "frames": torch.tensor([len(audio) for audio in audios]),
            "text": pad_sequence(list(texts), batch_first=True, padding_value=BLANK),
        }


def splits(frames: int) -> tuple[Utterances, Utterances]:
    return Utterances(2000, frames, seed=1), Utterances(200, frames, seed=2)


class Recogniser(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Conv1d(n, width, 5, padding=2) for n in (BANDS, width))
        self.head = nn.Linear(width, 1 + PHONES)

    def counts(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        phones = (batch["text"] != BLANK).sum()
        return {"loss": phones} if self.training else {"loss": phones, "error_rate": phones}

    def forward(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        x, frames, text = batch["audio"].mT, batch["frames"], batch["text"]
        is_real = torch.arange(x.size(2), device=x.device) < frames[:, None]
        for layer in self.layers:  # padding stays 0, or a sample would depend on its neighbours
            x = F.gelu(layer(x)) * is_real[:, None]
        scores = self.head(x.mT).float().log_softmax(2)
        phones = (text != BLANK).sum(1)
        loss = F.ctc_loss(scores.transpose(0, 1), text, frames, phones, BLANK, reduction="sum")
        if self.training:
            return {"loss": loss}
        paths = scores.argmax(2).masked_fill(~is_real, BLANK).tolist()
        heard = [[phone for phone, _ in itertools.groupby(path) if phone] for path in paths]
        said = [[phone for phone in row if phone] for row in text.tolist()]
        return {"loss": loss, "error_rate": torch.tensor(sum(map(edit_distance, heard, said)))}


def edit_distance(first: list[int], second: list[int]) -> int:
    row = list(range(len(second) + 1))
    for one in first:
        above, row = row, [row[0] + 1]
        for place, other in enumerate(second):
            row.append(min(above[place] + (one != other), above[place + 1] + 1, row[-1] + 1))
    return row[-1]
