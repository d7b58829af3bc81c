"""From a preset, a config.json or a Hub name to a description that `analytic` can count."""
