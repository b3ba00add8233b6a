"""Prints a Compose override for another number of clients.

python3 docker/clients.py 8 > docker-compose.override.yml
"""

import argparse
import json

IN_BASE_FILE = 4
GPUS = {
    "resources": {
        "reservations": {"devices": [{"driver": "nvidia", "count": "all", "capabilities": ["gpu"]}]}
    }
}


def override(count: int, gpus: bool) -> dict:
    names = [f"site-{index}" for index in range(count)]
    serve = "--listen 0.0.0.0:8443 --credentials /credentials --out runs/${RUN:-docker} --resume"
    own = "--credentials /credentials --state /state"
    services: dict[str, dict] = {
        "setup": {"environment": {"CLIENTS": ",".join(names)}},
        "server": {"command": f"config.yaml partition.clients={count} {serve}"},
    }
    for index, name in enumerate(names):
        services[name] = {
            "command": f"--server server:8443 --name {name} --partition {index} {own}",
            "volumes": [f"./docker/credentials/{name}:/credentials:ro", f"{name}:/state"],
        }
        if index >= IN_BASE_FILE:  # mounts merge by their target, so these replace site-1's
            services[name]["extends"] = {"file": "docker-compose.yml", "service": "site-1"}
        if gpus:
            services[name]["deploy"] = GPUS
    services |= {f"site-{index}": {"profiles": ["unused"]} for index in range(count, IN_BASE_FILE)}
    return {"services": services, "volumes": {name: {} for name in names}}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", type=int)
    parser.add_argument("--gpus", action="store_true", help="give every client the host's GPUs")
    arguments = parser.parse_args()
    if arguments.count < 1:
        parser.error("there must be at least one client")
    print(json.dumps(override(arguments.count, arguments.gpus), indent=2))
