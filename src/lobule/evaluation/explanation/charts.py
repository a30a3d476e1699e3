"""The figures of one stage of a model."""

from collections.abc import Iterator, Sequence

from lobule.core.box import Box
from lobule.core.grid import Array
from lobule.core.image import Image
from lobule.evaluation.figures import REFERENCE_COLOR, Chart, create_subplots
from lobule.evaluation.image_grid import ImagePanel, plot_images
from lobule.inference.session import sigmoid
from lobule.processing.preprocess.config import Slicing
from lobule.processing.preprocess.slices import SliceStack, compute_equalization_steps
from lobule.processing.resampling import resample_image
from lobule.tasks.outputs import Point
from lobule.training.strategies.slices.probe import StageActivations

PREDICTION_COLOR = "#ffaa28"


def create_equalization_chart(image: Array, box: Box | None, network_input: Array, config: Slicing) -> Chart:
    """Show each step from a 2D `image` to `network_input`."""
    steps = compute_equalization_steps(image[box.slices] if box else image, config)
    titles = ("image", "crop", "bilateral filter", "equalized", "resized")
    panels = list(map(ImagePanel, titles, (image, *steps, network_input)))
    return Chart("preprocessing", "preprocessing, step by step", plot_images(panels, 5))


def create_classifier_charts(
    input_names: Sequence[str], stack: SliceStack, index: int, reference: Image, logits: Image
) -> Iterator[Chart]:
    """Show the inputs at slice `index` and, for a volume, the probability of each slice."""
    probabilities = sigmoid(logits.array.ravel())
    caption = f"its sequences at one position; the probability of tumor is {probabilities[index]:.2f}"
    yield Chart("inputs", caption, plot_images(_create_input_panels(input_names, stack, index), 4))
    if len(probabilities) > 1:
        labels = resample_image(reference, stack.grid).array.any(axis=(1, 2))
        figure, (axes,) = create_subplots(1, 1, (7, 2.5))
        axes.bar(range(len(probabilities)), labels, 1, color=REFERENCE_COLOR, alpha=0.4)
        axes.plot(probabilities, ".-", color=PREDICTION_COLOR)
        axes.set(xlabel="slice", ylabel="probability of tumor")
        yield Chart("slices", "the probability of each slice", figure)


def create_mask_chart(
    input_names: Sequence[str], stack: SliceStack, index: int, reference: Image, logits: Image
) -> Chart:
    """Show the inputs, the reference and the prediction at slice `index`."""
    image = stack.inputs[0][index]
    expected, predicted = (resample_image(mask, stack.grid).array[index] > 0 for mask in (reference, logits))
    panels = [
        *_create_input_panels(input_names, stack, index),
        ImagePanel("reference", image, [(expected, REFERENCE_COLOR)]),
        ImagePanel("prediction", image, [(predicted, PREDICTION_COLOR)]),
        ImagePanel("disagreement", image, heatmap=predicted ^ expected),
    ]
    return Chart("outline", "input, reference and prediction", plot_images(panels, 5))


def create_activation_charts(
    recorded: StageActivations, image: Array, points: Sequence[Point]
) -> Iterator[Chart]:
    """Show feature maps, dynamic ReLUs, and the attention of the (x, y) fractions `points` over `image`."""
    panels = [
        ImagePanel(title, features, colormap="viridis") for title, features in recorded.features.items()
    ]
    yield Chart("features", "mean magnitude of the features at each level", plot_images(panels, 5))
    if recorded.multi_scale:
        panels = [
            ImagePanel(f"level {level}, {title}", pair[position], colormap="viridis")
            for position, title in enumerate(("without", "with"))
            for level, pair in enumerate(recorded.multi_scale, 1)
        ]
        figure = plot_images(panels, len(recorded.multi_scale))
        yield Chart("multi-scale", "encoder features without and with the multi-scale block", figure)
    if recorded.activations:
        figure, all_axes = create_subplots(len(recorded.activations), 4, (2.6, 2.4))
        for (title, (inputs, outputs)), axes in zip(recorded.activations.items(), all_axes, strict=True):
            axes.plot(inputs, outputs, ".", markersize=1)
            axes.plot([inputs.min(), 0, inputs.max()], [0, 0, inputs.max()], "k--", linewidth=0.8)
            axes.set(title=title, xlabel="input", ylabel="output")
        yield Chart("activations", "each block's last dynamic ReLU, with the standard ReLU dashed", figure)
    if recorded.attention is not None:
        row_count, column_count = recorded.attention.shape[:2]
        heatmaps = [
            recorded.attention[
                min(row_count - 1, int(y * row_count)), min(column_count - 1, int(x * column_count))
            ]
            for x, y in points
        ]
        panels = [
            ImagePanel("", image, heatmap=heatmap, marker=point)
            for heatmap, point in zip(heatmaps, points, strict=True)
        ]
        figure = plot_images(panels, 4)
        yield Chart("attention", "the attention of each marked point, in the last transformer layer", figure)


def _create_input_panels(input_names: Sequence[str], stack: SliceStack, index: int) -> list[ImagePanel]:
    return [
        ImagePanel(f"{name}, {channel.shape[2]}×{channel.shape[1]}", channel[index])
        for name, channel in zip(input_names, stack.inputs, strict=True)
    ]
