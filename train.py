"""Train: `python train.py optimizer=adamw sharding=zero`. Add --help for all options."""

import hydra
from omegaconf import DictConfig

from isotrain.commands import hydra_app


@hydra.main(config_path="conf", config_name="train", version_base="1.3")
def train(config: DictConfig) -> float | None:
    return hydra_app.train(config)


if __name__ == "__main__":
    hydra_app.run(train)
