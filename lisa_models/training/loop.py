"""The optimisation loop, and the state that lets it go on after a kill."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from timm.layers import DropPath
from timm.optim import create_optimizer_v2
from timm.scheduler import CosineLRScheduler
from timm.utils import distribute_bn
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from lisa_models.errors import InputError
from lisa_models.layers.lisa import LiSAAttention
from lisa_models.ops.dispatch import use_backend
from lisa_models.pictures.finding import Say
from lisa_models.pictures.sizes import area
from lisa_models.runtime.hardware import Hardware, Precision
from lisa_models.runtime.progress import Reporter, format_duration
from lisa_models.training.inference import evaluate
from lisa_models.training.loading import Batch, ImageDataset, ShuffledBatches, derive_seed
from lisa_models.training.recipe import LABEL_SMOOTHING, MAX_GRADIENT_NORM, WARMUP_SHARE, Recipe

CHECKPOINT_SECONDS = 300.0  # within a long epoch
PIXELS_PER_PIECE = 64 * 224**2  # the default batch at the usual size


@dataclass
class Position:
    """How far a run has come. `history` has one row of metrics per finished epoch."""

    step: int = 0
    seconds: float = 0.0
    epoch_loss_sum: float = 0.0
    history: list[dict[str, float]] = field(default_factory=list)


class Trainer:
    """AdamW under a warm-up and a cosine. Random draws are seeded from the step, so no generator is saved."""

    def __init__(
        self,
        model: nn.Module,
        train_set: ImageDataset,
        val_set: ImageDataset,
        recipe: Recipe,
        hardware: Hardware,
        reporter: Reporter,
        piece_size: int | None = None,
    ) -> None:
        """A process takes at most `piece_size` images through the model at once."""
        self.model = model
        self.train_set, self.val_set = train_set, val_set
        self.recipe, self.hardware, self.reporter = recipe, hardware, reporter
        self.batches = ShuffledBatches(len(train_set), recipe.batch_size, recipe.epochs, recipe.seed)
        has_batch_norm = any(isinstance(module, nn.BatchNorm2d) for module in model.modules())
        if self.batches.batch_size < (smallest := hardware.world_size * (2 if has_batch_norm else 1)):
            raise InputError(
                f"a batch of {self.batches.batch_size} is too small: each process needs an image, or two if "
                f"the model has batch norm. Raise --batch-size to {smallest}."
            )
        self.share = len(range(hardware.rank, self.batches.batch_size, hardware.world_size))
        self.piece_size = piece_size or recipe.batch_size
        starts = range(0, self.share, self.piece_size)
        self.pieces = [range(start, min(start + self.piece_size, self.share)) for start in starts]
        self.optimizer = create_optimizer_v2(
            model, "adamw", lr=recipe.lr, weight_decay=recipe.weight_decay, fused=True
        )
        warmup_steps = int(WARMUP_SHARE * self.batches.total_steps)
        self.schedule = CosineLRScheduler(
            self.optimizer,
            t_initial=max(2, self.batches.total_steps - warmup_steps),
            warmup_t=warmup_steps,
            warmup_lr_init=recipe.lr / (warmup_steps + 1),
            warmup_prefix=True,
            t_in_epochs=False,
        )
        in_fp16 = hardware.training_precision == Precision.fp16
        self.scaler = torch.amp.GradScaler(hardware.device.type, enabled=in_fp16)
        self.position = Position()

    @property
    def finished(self) -> bool:
        return self.position.step == self.batches.total_steps

    @property
    def between_epochs(self) -> bool:
        return self.position.step % self.batches.steps_per_epoch == 0

    def state_dict(self) -> dict[str, Any]:
        return {
            "model": self.model.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "scaler": self.scaler.state_dict(),
            "position": asdict(self.position),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.model.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])
        if state["scaler"]:  # empty unless the run was in fp16
            self.scaler.load_state_dict(state["scaler"])
        self.position = Position(**state["position"])

    def fit(self, save: Callable[[], None]) -> None:
        """Train to the last step. The first process calls `save` after each epoch, and within a long one."""
        position, batches = self.position, self.batches
        parallel = DistributedDataParallel(self.model) if self.hardware.world_size > 1 else self.model
        shares = batches.draws(position.step, self.hardware)
        draws = (share[piece.start : piece.stop] for share in shares for piece in self.pieces)
        parallel.train()
        loader = self.train_set.batches(draws, self.hardware)
        last_save = time.monotonic()
        origin = last_save - position.seconds
        steps = range(position.step, batches.total_steps)
        for _ in self.reporter.track(steps, "Training", batches.total_steps, position.step):
            position.epoch_loss_sum += self._step(parallel, loader)
            position.step += 1
            if self.between_epochs:
                self._end_epoch(origin)
                parallel.train()
            due = self.between_epochs or time.monotonic() - last_save > CHECKPOINT_SECONDS
            if due and self.hardware.is_primary:  # clocks differ, so saving must involve no other process
                position.seconds = time.monotonic() - origin
                save()
                last_save = time.monotonic()

    def _step(self, parallel: nn.Module, loader: Iterator[Batch]) -> float:
        self.schedule.step_update(self.position.step)
        parts = [self._add_gradient(parallel, piece, *next(loader)) for piece in self.pieces]
        self.scaler.unscale_(self.optimizer)
        gradient_norm = nn.utils.clip_grad_norm_(self.model.parameters(), MAX_GRADIENT_NORM)
        loss = self.hardware.sum(torch.stack(parts).sum()).item()
        if not math.isfinite(loss):
            self._stop("loss")
        if not self.scaler.is_enabled() and not gradient_norm.isfinite():  # fp16's scaler skips such a step
            self._stop("gradient")
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        return loss

    def _add_gradient(self, parallel: Any, piece: range, images: Tensor, labels: Tensor) -> Tensor:
        """Returns the piece's part of the batch's loss."""
        hardware = self.hardware
        torch.manual_seed(derive_seed(self.recipe.seed, self.position.step, hardware.rank))
        with parallel.no_sync() if hardware.world_size > 1 and piece.stop < self.share else nullcontext():
            with as_part_of_batch(self.model, piece, self.share), hardware.autocast(training=True):
                logits = parallel(images).float()
            total = F.cross_entropy(logits, labels, reduction="sum", label_smoothing=LABEL_SMOOTHING)
            part = total / self.batches.batch_size
            # DDP averages the gradients of the processes, whose shares of the batch may differ in size.
            self.scaler.scale(part * hardware.world_size).backward()
        return part.detach()

    def _end_epoch(self, origin: float) -> None:
        position, hardware = self.position, self.hardware
        if hardware.world_size > 1:
            distribute_bn(self.model, hardware.world_size)  # score the statistics that get saved
        batch_size = min(self.recipe.batch_size // hardware.world_size, self.piece_size)
        scores = evaluate(self.model, self.val_set, batch_size, hardware, self.reporter)
        if not math.isfinite(scores.loss):
            self._stop("validation loss")
        epoch, seconds = len(position.history) + 1, time.monotonic() - origin
        train_loss = position.epoch_loss_sum / self.batches.steps_per_epoch
        position.epoch_loss_sum = 0.0
        picture, _ = next(self.val_set.batches([[(0, None)]], replace(hardware, workers=0)))
        metrics = {
            "epoch": epoch,
            "lr": self.optimizer.param_groups[0]["lr"],
            "train_loss": train_loss,
            "val_loss": scores.loss,
            "val_top1": scores.top1,
            "val_top5": scores.top5,
            "seconds": seconds,
        }
        position.history.append(metrics | measure_local_branch(self.model, picture))
        epochs = self.recipe.epochs
        self.reporter.say(
            f"epoch {epoch:{len(str(epochs))}}/{epochs}  train loss {train_loss:.3f}  "
            f"val loss {scores.loss:.3f}  top-1 {scores.top1:5.1f}%  "
            f"{format_duration(seconds / epoch * (epochs - epoch))} left"
        )

    def _stop(self, quantity: str) -> NoReturn:
        epochs_done = len(self.position.history)
        kept = f"The output folder keeps the model of epoch {epochs_done}. " if epochs_done else ""
        in_fp32 = self.hardware.training_precision == Precision.fp32
        precision = "" if in_fp32 else ", or resume with --precision fp32"
        raise InputError(
            f"the {quantity} stopped being finite in epoch {epochs_done + 1}. {kept}"
            f"Start a new run with a lower --lr{precision}."
        )


@torch.no_grad()
def measure_local_branch(model: nn.Module, images: Tensor) -> dict[str, float]:
    """The local branch's share, and its entropy, which is 1 for a box blur. Both are means over layers."""
    measured = []

    def measure(layer: LiSAAttention, inputs: tuple[Tensor, tuple[int, int]]) -> None:
        walk = layer.factors(*inputs).walk
        assert walk is not None
        shares = walk.local[:, :, layer.num_prefix_tokens :]
        entropy = torch.special.entr(shares.cpu()).sum(-1).mean().item()
        measured.append((walk.alpha, entropy / math.log(shares.shape[-1])))

    layers = [
        layer for layer in model.modules() if isinstance(layer, LiSAAttention) and layer.local_window > 1
    ]
    if not layers:
        return {}
    with ExitStack() as hooks, use_backend("portable"):  # a GPU would compile kernels for this one call
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(measure))
        model.eval()(images)
    return dict(zip(("alpha", "local_entropy"), torch.tensor(measured).mean(0).tolist(), strict=True))


def piece_size_for(model: nn.Module, size: Sequence[int], say: Say) -> int | None:
    """A default batch of large pictures is taken in pieces, if the model learns the same from them."""
    if (fitting := max(1, PIXELS_PER_PIECE // area(size))) >= Recipe.batch_size:
        return None
    has_batch_norm = any(name.endswith("running_var") for name, _ in model.named_buffers())
    rates = (m.p if isinstance(m, nn.Dropout) else getattr(m, "drop_rate", 0) for m in model.modules())
    if not has_batch_norm and not any(rates):
        return fitting
    say(
        f"The model has {'batch norm' if has_batch_norm else 'dropout'}, so each batch is taken whole. If "
        f"memory runs out at this size, give a smaller one, such as --batch-size {max(fitting, 2)}."
    )
    return None


@contextmanager
def as_part_of_batch(model: nn.Module, piece: range, batch_size: int) -> Iterator[None]:
    """Stochastic depth draws for the whole batch, so that one seed drops the same paths however it is cut."""

    def drop(layer: DropPath, x: Tensor) -> Tensor:
        each = len(x) // len(piece)  # some models fold windows into the batch
        kept = DropPath.forward(layer, x.new_ones(each * batch_size, *[1] * (x.ndim - 1)))
        return x * kept[each * piece.start : each * piece.stop]

    with ExitStack() as stack:
        for layer in model.modules() if len(piece) < batch_size else ():
            if isinstance(layer, DropPath):
                vars(layer)["forward"] = partial(drop, layer)
                stack.callback(delattr, layer, "forward")
        yield
