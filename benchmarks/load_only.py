"""qlora_moe.py up to the moment when its weights are loaded."""

from common import ranks
from common.console import say
from common.engines.ds_config import DeepSpeedSetup
from common.entry import start
from fast_lm.model.load import load_weights
from recipes.qlora_moe import Config, build_model


def main(config: Config) -> None:
    ranks.connect()
    zero = DeepSpeedSetup(config, config.deepspeed)
    config.choose_automatic_values()
    config.ep_size = list(config.memory_options()["ep_size"])[-1]
    lm = build_model(config).lm
    load_weights(lm, config, zero.partitioner())
    say(f"bytes held: {sum(getattr(weight, 'ds_tensor', weight).nbytes for weight in lm.parameters())}")


if __name__ == "__main__":
    start(main, Config)
