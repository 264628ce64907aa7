from hypothesis import given
from hypothesis import strategies as st

from mpt_sweep.specs.labels import as_label, evaluation_labels, telling_apart
from samples import image_set, trial


def test_a_recipe_that_follows_the_model_is_not_named():
    rows = [
        {"model": "wrn40", "lr": "0.1", "epochs": "30", "model.head": "linear"},
        {"model": "wrn40", "lr": "0.2", "epochs": "30", "model.head": "godin"},
        {"model": "compact", "lr": "0.01", "epochs": "12", "model.head": "linear"},
        {"model": "crelu", "lr": "0.01", "epochs": "150"},
        {"model": "crelu", "lr": "0.02", "epochs": "150"},
    ]
    assert list(map(as_label, telling_apart(rows))) == [
        "model=wrn40, model.head=linear",
        "model=wrn40, model.head=godin",
        "model=compact",
        "model=crelu, lr=0.01",
        "model=crelu, lr=0.02",
    ]


def test_a_networks_options_are_named_under_every_loss():
    heads = (("cross_entropy", "linear"), ("cross_entropy", "layer_norm"), ("jem", "layer_norm"))
    rows = [{"loss": loss, "model.head": head} for loss, head in heads]
    assert telling_apart(rows) == rows


def test_a_seed_does_not_stand_in_for_a_rate():
    rows = [{"seed": "0", "lr": "0.1"}, {"seed": "1", "lr": "0.2"}]
    assert telling_apart(rows) == rows


KEYS = st.sampled_from(["model", "loss", "seed", "lr", "epochs", "model.head", "train_data"])


@given(st.lists(st.dictionaries(KEYS, st.sampled_from("abc")), max_size=8))
def test_rows_share_a_label_only_if_they_are_equal(rows):
    labels = list(map(as_label, telling_apart(rows)))
    assert [[a == b for a in labels] for b in labels] == [[a == b for a in rows] for b in rows]


def test_evaluations_are_named_by_their_sets():
    near, far = (image_set(name, "ood", fingerprint=f"c{len(name)}") for name in ("near", "far"))
    asked = [trial(ood=sets).evaluations[0] for sets in ([near], [near, far], [])]
    assert evaluation_labels(asked) == ["ood=near", "ood=near+far", "ood=none"]
    padded = asked[0].but(ood_fit="pad")
    assert evaluation_labels([asked[0], padded]) == ["ood_fit=resize", "ood_fit=pad"]
