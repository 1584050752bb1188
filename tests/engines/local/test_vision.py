"""Images on each network against transformers' own `generate`, on tiny models with random weights."""

import io

import pytest
from PIL import Image

torch = pytest.importorskip("torch")

import transformers  # noqa: E402
from transformers import AutoConfig, AutoModelForImageTextToText, BatchFeature  # noqa: E402

from wholeturn.engines.local import LocalOptions  # noqa: E402
from wholeturn.engines.local.models.native import NativeNetwork  # noqa: E402
from wholeturn.engines.local.models.paged import PagedNetwork  # noqa: E402
from wholeturn.engines.local.models.pretrained import choose_network  # noqa: E402
from wholeturn.engines.local.models.transformers_network import TransformersNetwork  # noqa: E402
from wholeturn.engines.local.models.vision import TransformersVision  # noqa: E402
from wholeturn.engines.local.network import ImageSpan, Readout, Span  # noqa: E402

IMAGE, OPEN, CLOSE = 90, 91, 92
TEXT = {"vocab_size": 100, "hidden_size": 128, "intermediate_size": 160, "num_hidden_layers": 2}
TEXT |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32, "initializer_range": 0.1}
TEXT |= {"pad_token_id": 0, "max_position_embeddings": 256}
EYE = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
EYE |= {"image_size": 32, "patch_size": 8, "initializer_range": 0.1}
WINDOWS = {"sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"]}
AXES = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [6, 5, 5], "partial_rotary_factor": 1.0}
QWEN_EYE = {"depth": 2, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 128}
QWEN_EYE |= {"patch_size": 4, "temporal_patch_size": 1, "num_position_embeddings": 64}
GEMMA4 = {"use_bidirectional_attention": "vision", "global_head_dim": 32, "vocab_size_per_layer_input": 100}
HYBRID = {"layer_types": ["linear_attention", "full_attention"], "rope_parameters": AXES}


def pixels(seed, *shape):
    return torch.rand(*shape, generator=torch.Generator().manual_seed(seed))


def square(seed):
    return {"pixel_values": pixels(seed, 1, 3, 32, 32)}


def patches(seed):
    return {"pixel_values": pixels(seed, 64, 48), "image_grid_thw": torch.tensor([[1, 8, 8]])}


def placed_patches(seed):
    places = torch.cartesian_prod(torch.arange(8), torch.arange(8))[None]
    return {"pixel_values": pixels(seed, 1, 64, 192), "image_position_ids": places}


# model type: (network, text configuration, vision configuration, the rest, a processor's output, token types)
MODELS = {
    "mistral3": (
        NativeNetwork,
        {"model_type": "mistral", "sliding_window": None},
        EYE | {"model_type": "pixtral", "head_dim": 16},
        {"spatial_merge_size": 1},
        lambda seed: square(seed) | {"image_sizes": torch.tensor([[32, 32]])},
        None,
    ),
    "llava": (
        PagedNetwork,
        {"model_type": "llama", "intermediate_size": 100},
        EYE,
        {"vision_feature_layer": -1},
        square,
        None,
    ),
    "idefics3": (
        NativeNetwork,
        {"model_type": "llama"},
        EYE,
        {"scale_factor": 2},
        lambda seed: {
            "pixel_values": pixels(seed, 1, 4, 3, 32, 32),
            "pixel_attention_mask": torch.ones(1, 4, 32, 32),
        },
        None,
    ),
    "gemma3": (PagedNetwork, WINDOWS, EYE, {"mm_tokens_per_image": 16}, square, "token_type_ids"),
    "gemma4": (
        PagedNetwork,
        WINDOWS | GEMMA4,
        EYE
        | {"pooling_kernel_size": 2, "num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 16},
        {},
        placed_patches,
        "mm_token_type_ids",
    ),
    "qwen3_vl": (
        TransformersNetwork,
        {"rope_parameters": AXES},
        QWEN_EYE | {"deepstack_visual_indexes": [0]},
        {},
        patches,
        "mm_token_type_ids",
    ),
    "qwen3_5": (TransformersNetwork, HYBRID, QWEN_EYE, {}, patches, "mm_token_type_ids"),
}
IMAGE_TOKENS = [OPEN, *[IMAGE] * 16, CLOSE]


class Processor:
    """Real ones need a family's tokenizer. This one seeds its pixels with the image's width."""

    image_token = "<image>"

    def __init__(self, process):
        self._process = process

    def __call__(self, images, **_):
        return BatchFeature({"input_ids": torch.tensor([IMAGE_TOKENS]), **self._process(images[0].width)})


def png(width):
    Image.new("RGB", (width, 1)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


@pytest.mark.parametrize("name", MODELS)
def test_two_images_among_text_give_the_logits_of_generate(name):
    kind, text, eye, rest, process, types = MODELS[name]
    transformers.set_seed(0)
    config = AutoConfig.for_model(name, text_config=TEXT | text, vision_config=dict(eye), **rest)
    config.image_token_id, config.vision_start_token_id = IMAGE, OPEN
    model = AutoModelForImageTextToText.from_config(config, dtype=torch.float32).eval().requires_grad_(False)
    if name == "gemma3":  # it starts as zeros, which would make all images alike
        model.model.multi_modal_projector.mm_input_projection_weight.normal_()
    prompt = torch.tensor([[5, 6, 7, *IMAGE_TOKENS, 8, 9, *IMAGE_TOKENS, 10, 11]])
    inputs = {key: torch.cat([process(1)[key], process(2)[key]]) for key in process(1)}
    inputs |= {types: (prompt == IMAGE).long()} if types else {}
    greedy = {"do_sample": False, "max_new_tokens": 4, "eos_token_id": None, "suppress_tokens": [IMAGE]}
    expected = model.generate(
        input_ids=prompt, **inputs, **greedy, output_logits=True, return_dict_in_generate=True
    )

    network = choose_network(model, LocalOptions(dtype="float32"))
    network.allocate(8)
    vision = TransformersVision(model, Processor(process), {})
    seen = [
        ImageSpan(start, start + len(IMAGE_TOKENS), vision.encode(png(n))) for n, start in ((1, 3), (2, 23))
    ]
    tokens, start, rows = expected.sequences[0, :-1].tolist(), 0, []
    while start < len(tokens):  # in chunks that would cut the images
        end = min(network.span_end(start + 7, seen), len(tokens))
        shown = [each for each in seen if each.start < end and start < each.end]
        readouts = [Readout(offset) for offset in range(end - start)]
        rows += network.forward([Span(0, tokens[start:end], start, range(8), readouts, shown)])[0]
        start = end
    assert type(network) is kind
    torch.testing.assert_close(
        torch.stack([torch.tensor(row) for row in rows[-4:]]), torch.cat(expected.logits), atol=2e-3, rtol=0
    )
