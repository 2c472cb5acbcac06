"""A script that knows nothing of a Probe: PaddleSeg's `train`, for two epochs of four batches.

Each picture is a bar on a background whose grey level is the sample's index. An argument names a
sample whose mask gets a class that does not exist.
"""

import random
import sys
import zlib
from pathlib import Path

import numpy as np
import paddle
import paddleseg
from paddleseg.core import train
from PIL import Image

SAMPLES = 16

for seed in (random.seed, np.random.seed, paddle.seed):
    seed(1)
Path("bars").mkdir(exist_ok=True)
for index in range(SAMPLES):
    mask = np.zeros((32, 32), "uint8")
    mask[8:24, index : index + 12] = 1
    Image.fromarray(np.where(mask, 255, index).astype("uint8")).save(f"bars/{index}.png")
    Image.fromarray(mask * (5 if sys.argv[1:] == [str(index)] else 1)).save(
        f"bars/{index}_mask.png"
    )
Path("bars/list.txt").write_text("".join(f"{n}.png {n}_mask.png\n" for n in range(SAMPLES)))

bars = paddleseg.datasets.Dataset(
    mode="train",
    dataset_root="bars",
    train_path="bars/list.txt",
    transforms=[paddleseg.transforms.Normalize()],
    num_classes=2,
)
network = paddleseg.models.PPLiteSeg(2, paddleseg.models.backbones.STDC1())
optimizer = paddle.optimizer.SGD(0.01, parameters=network.parameters())
losses = {"types": [paddle.nn.CrossEntropyLoss(axis=1)] * 3, "coef": [1] * 3}
train(network, bars, optimizer=optimizer, losses=losses, iters=8, batch_size=4, log_iters=100)
print("weights", zlib.crc32(b"".join(weight.numpy().tobytes() for weight in network.parameters())))
