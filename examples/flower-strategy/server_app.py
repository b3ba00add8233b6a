from pathlib import Path

import task
import torch
from flwr.app import ArrayRecord, Context, MetricRecord
from flwr.serverapp import Grid, ServerApp
from safetensors.torch import save

from fedopt.flower import Strategy

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    torch.manual_seed(0)
    model, (images, labels) = task.build().eval(), task.share(4)

    def evaluate(round: int, arrays: ArrayRecord) -> MetricRecord:
        model.load_state_dict(arrays.to_torch_state_dict())
        return MetricRecord({"accuracy": (model(images).argmax(1) == labels).float().mean().item()})

    # In place of flwr.serverapp.strategy.FedAvg(fraction_evaluate=0).
    strategy = Strategy(
        model, server={"aggregator": "ida", "optimizer": {"name": "adam", "lr": 0.02}}, fraction_evaluate=0
    )
    rounds = int(context.run_config["rounds"])
    result = strategy.start(grid, ArrayRecord(model.state_dict()), rounds, evaluate_fn=evaluate)
    out = Path(str(context.run_config["out"]) or f"model-{context.run_id}.safetensors").absolute()
    out.write_bytes(save(result.arrays.to_torch_state_dict()))
    print(f"The model is in {out}")
