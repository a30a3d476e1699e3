"""A complete task with its training strategy, in one module. docs/add-a-task.md walks through it."""

import numpy as np
import torch
from torch import nn

from lobule.core.box import Box
from lobule.models.card import Preprocessing, Stage
from lobule.processing.preprocess.resize import create_network_input, resize_image
from lobule.tasks.base import OutputSpec, Task
from lobule.tasks.registry import get_task, register_task
from lobule.training.cache import Sample
from lobule.training.registry import register_strategy
from lobule.training.schema import SingleScheduleRecipe
from lobule.training.strategy import ExportGraph, TrainingStrategy

SIZE = 32


class ShadowTask(Task):
    name = "shadow"
    modality = "ultrasound"
    outputs = (OutputSpec("shadow", "mask", "shadow_mask"),)
    labels = {1: "shadow"}


class ShadowStrategy(TrainingStrategy):
    def build_network(self, load_pretrained):
        return nn.Conv2d(2, 1, 1)

    def prepare_samples(self, row):
        case = get_task("shadow").open_case(row)
        inputs = create_network_input(case.load_image(), Box.from_shape(case.grid.shape), SIZE, None)
        mask = resize_image(case.read_mask("shadow_mask").astype(np.float32), (SIZE, SIZE))
        yield Sample({"inputs": inputs, "mask": mask[None, None]})

    def sample_batch(self, rng):
        samples = self.cache.select_samples(validation=False)
        return load_tensors(samples[rng.integers(len(samples))])

    def compute_loss(self, network, batch):
        inputs, mask = batch
        logits = self.context.run_network(network, inputs)
        return nn.functional.binary_cross_entropy_with_logits(logits, mask.to(logits))

    def compute_metrics(self, network):
        samples = self.cache.select_samples(validation=True)
        losses = [self.compute_loss(network, load_tensors(sample)).item() for sample in samples]
        return {"log_likelihood": -float(np.mean(losses)) if losses else None}

    def export_stages(self, network):
        preprocessing = Preprocessing(view="scan_area", size=SIZE)
        stage = Stage(name="shadow", inputs=["image"], preprocessing=preprocessing, graphs=["shadow.onnx"])
        sample_inputs = [[np.zeros((1, 2, SIZE, SIZE), np.float32)]]
        return [stage], {"shadow.onnx": ExportGraph(network, ["logits"], sample_inputs)}


def load_tensors(sample):
    return [torch.from_numpy(sample.arrays[name][...]) for name in ("inputs", "mask")]


register_task(ShadowTask())
register_strategy("shadow", SingleScheduleRecipe, ShadowStrategy, tasks=["shadow"])
