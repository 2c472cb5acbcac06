"""Export every user's id and embedding from a static recommender network.

    python examples/export_embeddings.py --out runs/users --file users.npz

The network is a small two-tower model, trained here for a moment on made-up ratings. Its user
embedding is an intermediate variable: after `executor.run` it is gone from the scope, and the Probe
fetches it without a change to the loop.
"""

import argparse

import numpy as np
import paddle
from paddle import nn, static

from hapi_probe import Probe, tap

USERS, AGES, ITEMS, WIDTH = 500, 7, 200, 256


class Recommender(nn.Layer):
    def __init__(self):
        super().__init__()
        self.user, self.age = nn.Embedding(USERS, 16), nn.Embedding(AGES, 16)
        self.user_tower = nn.Sequential(
            nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, WIDTH), nn.ReLU()
        )
        self.item_tower = nn.Sequential(nn.Embedding(ITEMS, 16), nn.Linear(16, WIDTH), nn.ReLU())
        self.rating = nn.Linear(WIDTH, 1)

    def embed_user(self, user_id, age):
        features = paddle.concat([self.user(user_id), self.age(age)], axis=1)
        return tap("user_embedding", self.user_tower(features))

    def forward(self, user_id, age, item_id):
        return self.rating(self.embed_user(user_id, age) * self.item_tower(item_id))


def age_of(user_ids):
    return user_ids % AGES


def build_training():
    main, startup = static.Program(), static.Program()
    with static.program_guard(main, startup), paddle.utils.unique_name.guard():
        ids = [static.data(name, [None], "int64") for name in ("user_id", "age", "item_id")]
        rating = static.data("rating", [None, 1], "float32")
        loss = nn.functional.mse_loss(Recommender()(*ids), rating)
        paddle.optimizer.Adam(0.01).minimize(loss)
    return main, startup


def build_user_tower():
    """Under a fresh name guard the parameters get the names, and so the values, of the trained."""
    program = static.Program()
    with static.program_guard(program, static.Program()), paddle.utils.unique_name.guard():
        ids = [static.data(name, [None], "int64") for name in ("user_id", "age")]
        embedding = Recommender().embed_user(*ids)
    return program, embedding


def train(executor, steps=30):
    main, startup = build_training()
    executor.run(startup)
    generator = np.random.default_rng(0)
    for _ in range(steps):
        users, items = generator.integers(USERS, size=64), generator.integers(ITEMS, size=64)
        ratings = (1 + (age_of(users) + items) % 5).astype("float32")[:, None]
        feed = {"user_id": users, "age": age_of(users), "item_id": items, "rating": ratings}
        executor.run(main, feed=feed)


def export(executor, program, out, batch_size=64):
    probe = Probe(["user_id", "user_embedding"], out=out)
    with probe.attach(executor, program, mode="predict"):
        for start in range(0, USERS, batch_size):
            users = np.arange(start, min(start + batch_size, USERS), dtype="int64")
            executor.run(program, feed={"user_id": users, "age": age_of(users)})
    run = probe.run
    ids = run.series("user_id", mode="predict").values[:]
    return ids, run.series("user_embedding", mode="predict").values[:]


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", default="runs/users", help="the run's folder")
    parser.add_argument("--file", default="users.npz", help="where the two arrays go")
    options = parser.parse_args(arguments)

    paddle.enable_static()
    paddle.seed(0)
    executor = static.Executor()
    train(executor)
    program, _ = build_user_tower()
    ids, embeddings = export(executor, program, options.out)
    np.savez(options.file, ids=ids, embeddings=embeddings)
    print(f"{options.file}: ids {list(ids.shape)}, embeddings {list(embeddings.shape)}")


if __name__ == "__main__":
    main()
