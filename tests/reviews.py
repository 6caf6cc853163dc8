"""A made-up aclImdb, small enough to learn in a second."""

import random

MOODS = {"neg": ["awful", "dull", "boring"], "pos": ["great", "lovely", "superb"]}
FILLER = ["the", "film", "was", "plot", "and", "café", "it's", "<br />", "acting,"]


def write_imdb(folder, per_class=60):
    rng = random.Random(0)
    for split in ("train", "test"):
        for label, moods in MOODS.items():
            (folder / split / label).mkdir(parents=True)
            for index in range(per_class):
                words = rng.choices(FILLER, k=rng.randint(0, 12)) + rng.choices(moods, k=3)
                rng.shuffle(words)
                (folder / split / label / f"{index}_5.txt").write_text(" ".join(words), "utf-8")
    (folder / "train/unsup").mkdir()
    (folder / "train/unsup/0_0.txt").write_text("no label")
    (folder / "train/pos/._0_5.txt").write_bytes(b"\x00\x05\x16\x07\xff")
    return folder
