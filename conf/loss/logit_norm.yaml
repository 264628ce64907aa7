name: logit_norm
temperature: 0.04
