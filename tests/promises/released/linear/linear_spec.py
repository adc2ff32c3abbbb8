from harness.config.job import RecipeSpec


class LinearSpec(RecipeSpec):
    features: int

    main = "linear:main"
