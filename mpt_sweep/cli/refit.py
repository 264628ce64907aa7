"""The `refit` command."""

from argparse import ArgumentParser
from functools import cache
from pathlib import Path

from mpt_sweep.cli.predict import add_run
from mpt_sweep.errors import UserError
from mpt_sweep.terminal import note


def refit(parser: ArgumentParser, arguments: list[str]) -> int:
    """Store the fitted detectors and thresholds that a finished run lacks.

    Nothing is trained, and the run's record stays as it is.
    """
    add_run(parser)
    parser.add_argument(
        "--score", metavar="NAME", help="only this one; by default, all that are built in"
    )
    parser.add_argument(
        "--cache-dir", type=Path, metavar="DIR", help="the sweep's cache_dir, if it set one"
    )
    options = parser.parse_args(arguments)

    from mpt_sweep.data.cache import Cache
    from mpt_sweep.device_images import DeviceImages
    from mpt_sweep.evaluation.evaluator import Evaluator
    from mpt_sweep.inference import check_code, load_model, on_best_device
    from mpt_sweep.runner.fits import StoredFits
    from mpt_sweep.specs.measurements import TRAIN_KEY
    from mpt_sweep.specs.runs import ImageSet
    from mpt_sweep.store.claims import Claim

    model = load_model(options.run, options.model)
    folder, device = model.folder, on_best_device(model)
    if options.score:
        chosen = [model.score_named(options.score)]
        check_code(folder, chosen[0].spec)
    else:
        chosen = [s for s in model.scores.values() if s.is_current and not s.spec.target]
        if others := [label for label, score in model.scores.items() if score not in chosen]:
            note(f"Left out unless --score names them: {', '.join(others)}.")
    decoded = Cache(options.cache_dir or folder.path.parents[1] / "cache", True)

    @cache
    def load(images: ImageSet) -> DeviceImages:
        try:
            return DeviceImages.of(decoded.load(images), device)
        except UserError:
            raise UserError(
                f"{decoded.folder} lacks the run's {images.split} images. Give --cache-dir, or "
                "repeat the sweep's command with prepare before its overrides"
            ) from None

    if (claim := Claim.take(folder.path)) is None:
        raise UserError(f"a sweep is working on {folder.path}; try again when it has ended")
    with claim:
        fits = StoredFits(folder, model.record, claim.check)
        for evaluation in model.record.evaluations:
            if specs := [each.spec for each in chosen if each.evaluation is evaluation]:
                asked = evaluation.but(detectors=[d for d in evaluation.detectors if d in specs])
                known = {TRAIN_KEY: model.record.measurements[TRAIN_KEY]}
                # One pass gives all the scores, and the evaluator keeps what it has found.
                evaluator = Evaluator(
                    model.network, model.record.run, asked, known, load, fits=fits
                )
                evaluator.threshold(specs[0])
    for score in chosen:
        model.judge(score.label, keep=1)  # names a detector whose fit cannot be stored
    print(f"Ready for predict and export: {', '.join(score.label for score in chosen)}.")
    return 0
