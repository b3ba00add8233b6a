"""An ordinary Flower ClientApp. It does not import fedopt."""

import task
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

app = ClientApp()


@app.train()
def train(message: Message, context: Context) -> Message:
    model = task.build()
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    images, labels = task.share(int(context.node_config["partition-id"]))
    metrics = MetricRecord({"train_loss": task.train(model, images, labels), "num-examples": len(labels)})
    return Message(
        RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics}), reply_to=message
    )
