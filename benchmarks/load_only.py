"""qlora_moe.py up to the moment when its weights are loaded."""

from common import ranks
from common.checkpoint.load import load_weights
from common.checkpoint.zero import partitioner
from common.console import say
from common.ds_config import read_ds_config
from common.entry import start
from recipes.qlora_moe import Config, build_model, choose_ep_size


def main(config: Config) -> None:
    ranks.connect()
    ds_config = read_ds_config(config.deepspeed, config.compute_dtype) if config.deepspeed else None
    lm = build_model(config, choose_ep_size(config)).lm
    load_weights(lm, config, partitioner(ds_config, config.compute_dtype))
    say(f"bytes held: {sum(getattr(weight, 'ds_tensor', weight).nbytes for weight in lm.parameters())}")


if __name__ == "__main__":
    start(main, Config)
