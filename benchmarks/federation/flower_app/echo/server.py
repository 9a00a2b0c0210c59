"""The ServerApp: Flower's FedAvg, in a loop that polls faster than `FedAvg.start` does."""

import time
from collections.abc import Iterable
from pathlib import Path

from flwr.app import ArrayRecord, ConfigRecord, Context, Message
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg

from . import finish, initial

POLL_SECONDS = 0.05

app = ServerApp()


def exchange(grid: Grid, messages: Iterable[Message]) -> list[Message]:
    """`Grid.send_and_receive` without its 3 s sleeps."""
    waiting, replies = set(grid.push_messages(messages)), []
    while waiting:
        time.sleep(POLL_SECONDS)
        for reply in grid.pull_messages(waiting):
            if reply.has_error():  # FedAvg would carry on without that site, and look fast
                raise RuntimeError(f"a site failed: {reply.error.reason}")
            waiting.remove(reply.metadata.reply_to_message_id)
            replies.append(reply)
    return replies


@app.main()
def main(grid: Grid, context: Context) -> None:
    values, sites, rounds, result = (context.run_config[key] for key in ("values", "sites", "rounds", "result"))
    strategy = FedAvg(fraction_evaluate=0.0, min_train_nodes=sites, min_available_nodes=sites)
    arrays, seconds = ArrayRecord([initial(values)]), []
    while len(list(grid.get_node_ids())) < sites:
        time.sleep(POLL_SECONDS)
    for number in range(1, rounds + 1):
        began = time.perf_counter()
        replies = exchange(grid, strategy.configure_train(number, arrays, ConfigRecord(), grid))
        if len(replies) != sites:
            raise RuntimeError(f"{len(replies)} of {sites} sites answered")
        arrays, _ = strategy.aggregate_train(number, replies)
        seconds.append(time.perf_counter() - began)
        del replies
    finish(arrays.to_numpy_ndarrays()[0], values, sites, seconds, Path(result))
