"""Where two models, or two ways to run one, differ."""
