"""The digits demo as a plain Hydra script, for Hydra's own launcher to sweep."""

import itertools
import json
import math
from dataclasses import dataclass
from pathlib import Path

import hydra
import numpy as np
import torch
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from sklearn import datasets, metrics

import stock


@dataclass
class Settings:
    alpha: float = 4
    seed: int = 0


ConfigStore.instance().store("settings", Settings)


@hydra.main(config_name="settings", version_base="1.3")
def main(settings: Settings) -> None:
    torch.manual_seed(settings.seed)
    digits = datasets.load_digits()
    images = torch.tensor(digits.images / 8 - 1).float()[:, None].repeat(1, 3, 1, 1)
    labels, cut = torch.tensor(digits.target), 1438
    photos = (
        torch.tensor(np.array(datasets.load_sample_images().images)).float().mean(3) / 127.5 - 1
    )
    patches = photos.unfold(1, 32, 32).unfold(2, 32, 32).reshape(-1, 1, 32, 32)
    outside = torch.nn.functional.avg_pool2d(patches, 4).repeat(1, 3, 1, 1)

    network = stock.Network(10, depth=3, width=32)
    training = stock.steps(network, images[:cut], labels[:cut], "joint_ce", settings.alpha, 64)
    for _ in itertools.islice(training, 30 * math.ceil(cut / 64)):
        pass

    with torch.no_grad():
        results = {"train": metrics.accuracy_score(labels[:cut], network(images[:cut]).argmax(1))}
        for level in range(11):
            noise = level / 10 * (2 * torch.rand_like(images[cut:]) - 1)
            guesses = network((images[cut:] + noise).clamp(-1, 1)).argmax(1)
            results[f"noise {level}"] = metrics.accuracy_score(labels[cut:], guesses)
        logits = network(torch.cat([images[cut:], outside]))
    truth = np.arange(len(logits)) < len(images) - cut
    for at, score in enumerate(
        (logits.log_softmax(1).amax(1), logits.logsumexp(1), logits.amax(1))
    ):
        results[f"auroc {at}"] = metrics.roc_auc_score(truth, score)
        results[f"aupr {at}"] = metrics.average_precision_score(truth, score)
    folder = Path(HydraConfig.get().runtime.output_dir)
    (folder / "results.json").write_text(json.dumps(results))
    torch.save(network.state_dict(), folder / "weights.pt")


if __name__ == "__main__":
    main()
