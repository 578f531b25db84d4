"""What describes one invocation of a job. Unlike its spec, it may differ when the job resumes."""

from typing import Any

from msgspec import Struct


class Facts(Struct, frozen=True, kw_only=True):
    """What one worker knew of the whole job. Older folders lack those with a default."""

    # The invocation
    invocation: str  # an id that its workers share
    started: str
    seconds: float
    overhead: tuple[int, int]  # the forward and backward passes of checks, calibration and tuning
    provenance: dict[str, Any] = {}  # the caller's own facts, or the command line's `Origin`

    # The machine
    robfast: str
    torch: str
    python: str
    hardware: str
    device: str

    # The model
    random_model: bool
    classes: int | None = None
    output: str | None = None  # the one that was evaluated, if the model gives several
    has_slope: bool | None = None
    gradient_error: str | None = None
    bridges: list[str] = []  # where BPDA was applied
    proxies: list[str] = []  # that were attacked in turn, in plain words
    visible_share: float = 1.0  # of the model's slope, in its gradient

    # The search
    revision: int  # of the attacks
    backend: str
    batch_size: int
    tuning: str
    attack_names: list[str] = []
    access: str = "gradients"
    soft_slopes: bool = False
    tf32: bool = False

    # The data
    own_labels: bool = False  # the model's clean outputs served as the labels
    class_folders: dict[str, Any] | None = None  # the fields of a `ClassFolders`
    class_names: tuple[str, ...] | None = None  # of the classes in label maps
    turned_pictures: int = 0


class Origin(Struct, frozen=True):
    """Where the command line found the model and the data. A job from Python has none of this."""

    command: str | None = None
    model: str | None = None
    weights: str | None = None
    weights_key: str | None = None
    model_dir: str | None = None
    scales_arrays: bool = False
    resize: int | None = None  # of arrays, inside the model
    data: dict[str, Any] | None = None  # the fields of a `DataRecipe`
