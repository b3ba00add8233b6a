"""Many clients in one process: python -m tests.deployment.crowd ADDRESS FIRST STOP"""

import asyncio
import functools
import sys
from pathlib import Path

import torch

from fedopt.data.sources.digits import Digits
from fedopt.transport.credentials import Credentials
from fedopt.transport.settings import ClientOptions
from fedopt_client.client import Client


async def main(address, first, stop):
    await asyncio.gather(
        *(
            Client(
                address,
                f"c{i}",
                Credentials.read(Path(f"credentials/c{i}")),
                ClientOptions(partition=i),
                Path("state"),
            ).run()
            for i in range(int(first), int(stop))
        )
    )


if __name__ == "__main__":
    torch.set_num_threads(1)
    Digits.load = functools.cache(Digits.load)  # one copy for all of them
    asyncio.run(main(*sys.argv[1:]))
