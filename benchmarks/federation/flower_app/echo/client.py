"""The ClientApp. Flower imports it afresh in every round, so it stays apart from the server's imports."""

from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from . import shift

app = ClientApp()


@app.train()
def train(message: Message, context: Context) -> Message:
    [model] = message.content["arrays"].to_numpy_ndarrays()
    model += shift(context.node_config["site"])
    reply = {"arrays": ArrayRecord([model]), "metrics": MetricRecord({"num-examples": 1})}
    return Message(RecordDict(reply), reply_to=message)
