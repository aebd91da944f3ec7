"""The session env's user-steps a CPU-second, with random slates.

    python benchmarks/env_speed.py SIMULATOR USERS [compile]

It starts timing when it reads a line. Start two versions that way on one core, and any drift in
the machine's speed affects both alike.
"""

import sys
import time

import torch

import kuaisim


def main(folder, users, compiles=None):
    torch.set_num_threads(1)
    simulator = kuaisim.load_simulator(folder)
    shape = (int(users), 6)
    options = {"compile": True} if compiles else {}  # Release 0.1.0 has no such argument.
    env = kuaisim.make("session", simulator, users=shape[0], **options)
    env.reset()
    for _ in range(20):
        env.step(torch.randint(simulator.n_items, shape))
    input("ready\n")
    start = time.process_time()
    steps = 0
    while time.process_time() - start < 4:
        env.step(torch.randint(simulator.n_items, shape))
        steps += shape[0]
    print(f"{steps / (time.process_time() - start):,.0f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
