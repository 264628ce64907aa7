name: react
percentile: 0.9
