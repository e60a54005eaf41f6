"""Each remedy as the lines to put in a script. A trial runs those very lines."""

from collections.abc import Iterable
from typing import Literal, NamedTuple


class ScriptSurvey(NamedTuple):
    """What a dry run has shown of a script's model and optimizer."""

    model: int | None = None
    """Its number among the modules of its class; None if it was not seen being built."""
    model_class: str = ""
    model_type: str = ""
    """For a model of transformers, its configuration's `model_type`."""
    blocks: tuple[str, ...] = ()
    """The paths of the repeated blocks."""
    block_classes: tuple[str, ...] = ()
    """Their classes, if no other module is of one of them."""
    is_float32: bool = False
    takes_floats: bool = False
    takes_labels: bool = False
    has_autocast: bool = False
    has_batch_norm: bool = False
    optimizer: str = ""
    """The name of its class, if that is in `torch.optim`."""
    flops: int = 0
    """In the matrix products, convolutions and attention of one batch of the second step."""
    libraries: tuple[str, ...] = ()
    """The modules that it imported and that another trial need not import again."""


class Edit(NamedTuple):
    """One change to a script."""

    name: str
    place: Literal["top", "model", "loop", "command"]
    """Where the lines go: before all else, after the model is built, in place of the loop's
    backward pass and step, or on the command line."""
    lines: str
    changes_results: bool = False
    batch: int | None = None
    accumulated: int = 1
    gpus: int | None = None


def batch_of(edits: Iterable[Edit]) -> int | None:
    return next((edit.batch for edit in edits if edit.batch), None)


def gpus_of(edits: Iterable[Edit]) -> int | None:
    return next((edit.gpus for edit in edits if edit.gpus), None)


CHUNKED_MODELS = ("gemma", "gpt2", "llama", "mistral", "phi3", "qwen2", "qwen3")
"""Those whose loss and gradients are tested to stay the same. Gemma 2, for one, caps its logits."""

_CHUNKED_LOSS = """\
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint
head, whole_loss = model.lm_head, model.loss_function
project = head.forward
head.forward = lambda hidden: hidden if head.training else project(hidden)
def chunk_loss(hidden, labels):
    return F.cross_entropy(project(hidden).float(), labels, reduction="sum")
def chunked_loss(logits, labels, num_items_in_batch=None, **options):
    if not head.training:
        return whole_loss(logits, labels, num_items_in_batch=num_items_in_batch, **options)
    labels = F.pad(labels, (0, 1), value=-100)[..., 1:].flatten()
    chunks = zip(logits.flatten(0, 1).split(1024), labels.split(1024))
    total = sum(checkpoint(chunk_loss, *chunk, use_reentrant=False) for chunk in chunks)
    return total / ((labels != -100).sum() if num_items_in_batch is None else num_items_in_batch)
model.loss_function = chunked_loss  # in training, the model's logits are now hidden states"""
_AUTOCAST = 'model.forward = torch.autocast("cuda", torch.bfloat16)(model.forward)'


def expandable_segments(conf: str) -> Edit:
    """`conf` has the settings that the job already has."""
    line = ",".join(filter(None, (conf, "expandable_segments:True")))
    lines = f'import os\nos.environ["PYTORCH_CUDA_ALLOC_CONF"] = {line!r}'
    return Edit("expandable segments", "top", lines)


def smaller_batch(batch: int, arguments: str) -> Edit:
    return Edit(f"batch {batch}", "command", f"the arguments {arguments}", True, batch)


def accumulation(survey: ScriptSurvey, batch: int, times: int, arguments: str) -> Edit:
    lines = (
        f"# Run with {arguments!r}. A Trainer needs only {times} times its steps of accumulation.\n"
        f"(loss / {times}).backward()\n"
        f"if (step + 1) % {times} == 0:\n"
        "    optimizer.step()\n"
        "    optimizer.zero_grad()"
    )
    name = f"batch {batch}, accumulated {times} times"
    return Edit(name, "loop", lines, survey.has_batch_norm, batch, times)


def more_gpus(gpus: int) -> Edit:
    return Edit(f"{gpus} GPU{'s' * (gpus > 1)}", "command", f"{gpus} processes in all", gpus=gpus)


def checkpointing(survey: ScriptSurvey, count: int) -> Edit:
    """Of the first blocks."""
    found = f"[m for m in model.modules() if type(m).__name__ in {list(survey.block_classes)}]"
    if not survey.block_classes:
        found = f"[model.get_submodule(name) for name in {list(survey.blocks)}]"
    lines = (
        "from functools import partial\n"
        "from torch.utils.checkpoint import checkpoint\n"
        f"blocks = {found}\n"
        f"for block in blocks[:{count}]:\n"
        "    block.forward = partial(checkpoint, block.forward, use_reentrant=False)"
    )
    if survey.model_type:  # its own way also turns off the cache of keys and values
        lines = 'model.gradient_checkpointing_enable({"use_reentrant": False})'
        if count < len(survey.blocks):
            lines += f"\nblocks = {found}\nfor block in blocks[{count}:]:\n"
            lines += "    block.gradient_checkpointing = False"
    return Edit(f"checkpoint {count} of {len(survey.blocks)} blocks", "model", lines)


def chunked_loss() -> Edit:
    return Edit("chunked loss", "model", _CHUNKED_LOSS)


def autocast() -> Edit:
    return Edit("bfloat16 autocast", "model", f"import torch\n{_AUTOCAST}", True)


def bfloat16(survey: ScriptSurvey) -> Edit:
    lines = "import torch\nmodel.to(torch.bfloat16)" + f"\n{_AUTOCAST}" * survey.takes_floats
    if survey.model_type and not survey.takes_floats:  # rotary frequencies must stay in float32
        lines = "for weight in model.parameters():\n    weight.data = weight.data.bfloat16()"
    return Edit("bfloat16 weights", "model", lines, True)


def optimizer_in_8_bits(name: str) -> Edit:
    lines = (
        "import bitsandbytes, torch\n"
        f"class {name}(bitsandbytes.optim.{name}8bit):\n"
        "    def __init__(self, *args, fused=None, foreach=None, **options):\n"
        "        super().__init__(*args, **options)\n"
        f"torch.optim.{name} = {name}"
    )
    return Edit(f"8-bit {name}", "top", lines, True)


def factored_optimizer(name: str) -> Edit:
    lines = (
        "import torch\n"
        f"class {name}(torch.optim.Adafactor):\n"
        "    def __init__(self, params, lr=1e-3, *_, weight_decay=0.0, **__):\n"
        "        super().__init__(params, lr, weight_decay=weight_decay)\n"
        f"torch.optim.{name} = {name}"
    )
    return Edit("Adafactor", "top", lines, True)
