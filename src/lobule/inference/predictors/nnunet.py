"""The predictor for an imported nnU-Net: the view `tiles`."""

from collections.abc import Iterable, Sequence
from functools import reduce
from itertools import combinations
from operator import iadd

import numpy as np
import onnxruntime

from lobule.core.errors import ModelError
from lobule.core.grid import Array, Grid
from lobule.core.image import Image, LabelMap
from lobule.inference.adaptive_ensemble import average_until_stable
from lobule.inference.predictors.base import Predictor, StageInput
from lobule.inference.session import name_inputs, open_session
from lobule.inference.sliding_window import Tile, Tiles
from lobule.models.card import Stage, Tiling
from lobule.models.store import ModelDirectory
from lobule.processing.filters import dilate_volume
from lobule.processing.preprocess.nnunet import compute_lesion_logits, prepare_inputs, restore_logits
from lobule.processing.preprocess.slices import BACKGROUND_LOGIT, CHEST_WALL_MARGIN_MM, get_reference_channel
from lobule.processing.resampling import resample_image

TTA_LOGIT_THRESHOLD = -4  # Run the other folds and flips where the first pass exceeds this logit (2%).
TTA_MARGIN_MM = 5  # Around the breast. The heart and the great vessels beyond it get one pass.
TISSUE_THRESHOLD = 0.15  # As a fraction of the range from an image's 1st to its 99th percentile.
MIN_TISSUE_FRACTION = 0.001  # A tile with less tissue is air.
CHEST_WALL_ZONE = 1
BREAST_ZONE = 2


class NnunetPredictor(Predictor[Tiling]):
    """Places tiles exactly as nnU-Net does, since each is instance-normalized. Shortcuts only skip passes."""

    def __init__(self, directory: ModelDirectory, stage: Stage, threads: int, device: str) -> None:
        super().__init__(directory, stage, threads, device)
        config = self.preprocessing
        if len(config.scaling) != len(stage.inputs):
            raise ModelError(
                f"the card has {len(config.scaling)} scalings, expected one for each of "
                f"its {len(stage.inputs)} inputs",
                directory.path,
            )
        self._patch_shape = [1, *config.patch][-3:]  # A 2D patch is a volume of one slice.
        axes = [axis - len(config.patch) for axis in config.mirror_axes]
        self._tta_passes = list_passes(len(stage.graphs), axes)

    @property
    def uses_breast(self) -> bool:
        return "breast" in self.preprocessing.shortcuts

    def open_graph(self, graph: bytes) -> onnxruntime.InferenceSession:
        return open_session(graph, (), self.threads, self.device, True)

    def predict_logits(self, stage_input: StageInput) -> Image:
        grid = stage_input.channels[get_reference_channel(self.stage.inputs)].grid
        images = [resample_image(stage_input.channels[name], grid) for name in self.stage.inputs]
        zones = _compute_zones(stage_input.breast) if self.uses_breast else None
        slabs = [slice(None)]
        if self.preprocessing.planar:
            # A model trained on 2D images had each one cropped and normalized separately.
            slabs = [slice(index, index + 1) for index in range(grid.shape[0])]
        logits = []
        for slab in slabs:
            slab_grid = grid.crop((slab, slice(None), slice(None)))
            slab_images = [Image(image.array[slab], slab_grid) for image in images]
            logits.append(self._predict_volume(slab_images, slab_grid, zones))
        return Image(np.concatenate(logits), grid)

    def _predict_volume(self, images: Sequence[Image], grid: Grid, zones: LabelMap | None) -> Array:
        config = self.preprocessing
        prepared = prepare_inputs(config, images, grid)
        tiles = Tiles(prepared.grid.shape, self._patch_shape)
        inputs = tiles.pad(prepared.inputs)
        if zones is None:
            zone_array = np.full(prepared.grid.shape, BREAST_ZONE, np.uint8)
        else:
            zone_array = resample_image(zones, prepared.grid).array
        roi_mask = tiles.pad(zone_array >= CHEST_WALL_ZONE)
        selected = [tile for tile in tiles.all if zones is None or tiles.has_weight_in(tile, roi_mask)]
        if "air" in config.shortcuts:
            tissue = tiles.pad(_threshold_tissue(prepared.inputs))
            selected = [tile for tile in selected if tissue[tile].mean() >= MIN_TISSUE_FRACTION]
        if not selected:
            return np.full(grid.shape, BACKGROUND_LOGIT)

        pass_count = len(self._tta_passes)

        def run_tile(tile: Tile, pass_index: int) -> Array:
            return self.run_pass(inputs[:, *tile], *self._tta_passes[pass_index])

        def average_passes(tile: Tile) -> tuple[Tile, Array]:
            return tile, reduce(iadd, (run_tile(tile, index) for index in range(pass_count))) / pass_count

        # Lazy, so that each tile is blended and freed unless screening needs all tiles first.
        tile_logits: Iterable[tuple[Tile, Array]] = map(average_passes, selected)
        if pass_count > 1 and {"screen", "early_stop"} & set(config.shortcuts):
            first_logits = [(tile, run_tile(tile, 0)) for tile in selected]
            screening = tiles.blend(first_logits, BACKGROUND_LOGIT)
            candidates = compute_lesion_logits(screening, config.lesion_outputs) > TTA_LOGIT_THRESHOLD
            candidates &= tiles.pad(zone_array == BREAST_ZONE)
            # Folds can disagree on a whole lesion, so each of them runs. The first passes are one of each.
            min_pass_count = len(self.stage.graphs) if "early_stop" in config.shortcuts else pass_count
            tile_logits = average_until_stable(
                tiles, first_logits, candidates, run_tile, pass_count, min_pass_count, config.lesion_outputs
            )
        blended = tiles.blend(tile_logits, BACKGROUND_LOGIT)
        outputs = np.where(roi_mask, blended, BACKGROUND_LOGIT)
        return restore_logits(config, prepared, outputs[:, *tiles.inner], grid)

    def run_pass(self, tile: Array, fold: int, flip_axes: tuple[int, ...]) -> Array:
        """Run one fold on one mirror image of a (channels, slices, rows, columns) tile."""
        # Graphs take and return (slices, channels, rows, columns).
        batch = np.ascontiguousarray(np.flip(tile, flip_axes).swapaxes(0, 1))
        (outputs,) = self.load_sessions()[fold].run(None, name_inputs([batch]))
        return np.flip(outputs.swapaxes(0, 1), flip_axes).copy()


def list_passes(fold_count: int, mirror_axes: Sequence[int]) -> list[tuple[int, tuple[int, ...]]]:
    """List every (fold, flipped axes), ordered so that the first few already represent the ensemble."""
    subsets = [axes for count in range(len(mirror_axes) + 1) for axes in combinations(mirror_axes, count)]
    # Flips alternate with their complements, which cancel their directional bias.
    flips = list(dict.fromkeys(axes for pair in zip(subsets, subsets[::-1], strict=True) for axes in pair))
    return [
        (fold, flips[(offset + fold) % len(flips)])
        for offset in range(len(flips))
        for fold in range(fold_count)
    ]


def _compute_zones(breast: LabelMap | None) -> LabelMap | None:
    """Label the breast and its TTA margin `BREAST_ZONE`, and the surrounding margin `CHEST_WALL_ZONE`."""
    if breast is None or not breast.array.any():
        return None
    inner, outer = (
        dilate_volume(breast.array > 0, breast.grid.to_voxel_radius(margin_mm))
        for margin_mm in (TTA_MARGIN_MM, CHEST_WALL_MARGIN_MM)
    )
    return LabelMap(np.add(inner, outer, dtype=np.uint8), breast.grid)


def _threshold_tissue(inputs: Array) -> Array:
    low, high = np.percentile(inputs[:, :, ::2, ::2], [1, 99], axis=(1, 2, 3), keepdims=True)
    return (inputs > low + TISSUE_THRESHOLD * (high - low)).any(axis=0)
