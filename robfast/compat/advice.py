"""Each drop-in's remedies, in the terms of the library that it stands in for."""

from typing import TypeAlias

from robfast.core.errors import (
    DatasetMissing,
    DependsOnBatch,
    GradientUnavailable,
    InputError,
    PixelsOutOfRange,
    TooFewClasses,
)

Remedies: TypeAlias = dict[type[InputError], str]

UNIT_PIXELS = "give pixels and eps in [0, 1], and let the model rescale them"
ONE_AT_A_TIME = "give one image at a time"

AUTOATTACK: Remedies = {
    PixelsOutOfRange: UNIT_PIXELS,
    TooFewClasses: "use version='race', or 'custom' with attacks_to_run=['apgd-ce', 'square']",
    GradientUnavailable: "use version='custom' with attacks_to_run=['square'], which needs no "
    "gradient and is weaker",
    DependsOnBatch: "use bs=1",
}
BENCHMARK: Remedies = {
    PixelsOutOfRange: UNIT_PIXELS,
    TooFewClasses: "use attack='race'",
    DependsOnBatch: "use batch_size=1",
    DatasetMissing: "name that folder's parent with data_dir",
}
BENCHMARK_CORRUPTIONS: Remedies = {
    DatasetMissing: "name that folder's parent with corruptions_data_dir",
}
CRATTACK: Remedies = {
    PixelsOutOfRange: UNIT_PIXELS,
    DependsOnBatch: ONE_AT_A_TIME,
}
TORCHATTACKS: Remedies = {
    PixelsOutOfRange: "give pixels in [0, 1], or normalised images after "
    "set_normalization_used(mean, std) with their own mean and std",
    TooFewClasses: "use APGD with loss='ce', FAB or Square",
    GradientUnavailable: "use torchattacks.Square, which needs no gradient and is weaker",
    DependsOnBatch: ONE_AT_A_TIME,
}
