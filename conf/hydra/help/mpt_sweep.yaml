app_name: mpt_sweep
header: Train and judge grids of MPT-regularised image classifiers.
footer: Hydra's own flags (--cfg job, --config-dir DIR, ...) are listed by --hydra-help.
template: |
  ${hydra.help.header}

  == Sweeps ==
  python -m mpt_sweep -m alpha=1,2,4,8                        the quick demo, on 8x8 digits
  python -m mpt_sweep -m dataset=mnist 'seed=range(3)'        lists and ranges multiply into a grid
  python -m mpt_sweep -m experiment=modern                    a good CIFAR-10 model, with and without MPT
  python -m mpt_sweep -m experiment=mini                      the paper's experiment in miniature
  python -m mpt_sweep -m experiment=table4 dry_run=true       the other OOD methods, with and without MPT
  python -m mpt_sweep -m experiment=paper dry_run=true        the 1080 runs, what is done, the cost
  python -m mpt_sweep -m experiment=paper hydra/launcher=slurm site=site.yaml
  python -m mpt_sweep dataset=custom dataset.path=pets 'ood=[other]' model=pretrained model.frozen=true

  Repeating a command does only what is missing. Ctrl-C saves checkpoints and stops.
  docs/sweeps.md explains every setting.

  == Other commands (each has --help) ==
  python -m mpt_sweep prepare [overrides]      get and check the data that a sweep needs
  python -m mpt_sweep check [site=site.yaml]   try and time training on this machine or a cluster's
  python -m mpt_sweep status DIR               count runs by state, with causes of failure
  python -m mpt_sweep show DIR [lr=0.1 ...]    one run: its settings, curves so far and results
  python -m mpt_sweep cancel DIR               end the sweep's SLURM jobs
  python -m mpt_sweep forget DIR               stop counting runs that are no longer wanted
  python -m mpt_sweep report DIR [DIR ...]     tables, figures, verdicts and one HTML page
  python -m mpt_sweep best DIR                 choose a run on validation images, and print its folder
  python -m mpt_sweep predict RUN IMAGES...    each image's class, OOD score and verdict
  python -m mpt_sweep export RUN               one ONNX file that gives the same answers
  python -m mpt_sweep refit RUN                store the fitted detectors and thresholds that a run lacks

  == Groups (group=option) ==
  prior= also takes a set of outliers, by name or path, as in prior=cifar100.

  $APP_CONFIG_GROUPS
  == Settings (key=value) ==
  $CONFIG
  ${hydra.help.footer}
