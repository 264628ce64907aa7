_target_: hydra_plugins.mpt_sweep_sweeper.GridSweeper
params: null
