name: conditional_ce
