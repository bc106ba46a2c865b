"""Tiny vision-language models with their processors, and transformers' own answers from them."""

import base64
import io
import json
import re
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image
from transformers.models.smolvlm import processing_smolvlm

import tiny
from drafthead.targets.vision.loading import without_videos

_ENCODER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
_ENCODER |= {"num_attention_heads": 2, "patch_size": 4}
_GEMMA_TOKENS = {"image_token": "<img>", "boi_token": "<boi>", "eoi_token": "<eoi>"}
_MROPE = {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.5}
_MROPE |= {"mrope_section": [4, 2, 2], "mrope_interleaved": True}
# SmolVLM2's processor insists on this package, which it uses for videos alone.
processing_smolvlm.num2words = str
FAMILIES = ["smolvlm", "smolvlm2", "qwen3_5", "qwen3_5_moe", "gemma3", "gemma4", "gemma4_both_ways"]


def _tokenizer(printed, named=None, others=()):
    template = (
        "{% for m in messages %}{{ m['role'][0] }}:{% if m['content'] is string %}{{ m['content'] }}"
        "{% else %}{% for part in m['content'] %}{% if part['type'] == 'image' %}" + printed + ""
        "{% else %}{{ part['text'] }}{% endif %}{% endfor %}{% endif %}<end>{% endfor %}"
        "{% if add_generation_prompt %}a:{% endif %}"
    )
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tiny.byte_tokenizer().backend_tokenizer,
        eos_token="<end>",
        pad_token="<end>",
        chat_template=template,
        **named or {},
    )
    tokenizer.add_tokens(list(others), special_tokens=True)
    return tokenizer


def _text(family, **changes):
    sizes = {"vocab_size": 288, "max_position_embeddings": 1024, "pad_token_id": 1}
    return tiny.COMMON | tiny.FAMILIES[family][2] | sizes | changes


def _smolvlm(family):
    tiles = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
    marks = ["<image>", "<fake_token_around_image>", "<end_of_utterance>", "<global-img>", *tiles]
    tokenizer = _tokenizer("<image>", others=marks)
    name = "SmolVLM" if family == "smolvlm2" else "Idefics3"
    config = getattr(transformers, f"{name}Config")(
        text_config=_text("llama", model_type="llama"),
        vision_config=_ENCODER | {"image_size": 24},
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        pad_token_id=1,
    )
    images = getattr(transformers, f"{name}ImageProcessorPil")(
        size={"longest_edge": 48}, max_image_size={"longest_edge": 24}
    )
    return config, tokenizer, images, {"processor_class": f"{name}Processor", "image_seq_len": 9}


def _qwen(family):
    marks = ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"]
    tokenizer = _tokenizer("<|vision_start|><|image_pad|><|vision_end|>", others=marks)
    vision = {"hidden_size": 16, "intermediate_size": 16, "patch_size": 4, "depth": 1}
    vision |= {"num_heads": 2, "out_hidden_size": 32, "num_position_embeddings": 4}
    names = ["image_token_id", "video_token_id", "vision_start_token_id", "vision_end_token_id"]
    config = transformers.AutoConfig.for_model(
        family,
        text_config=_text(family, rope_parameters=dict(_MROPE)),
        vision_config=vision,
        **dict(zip(names, tokenizer.convert_tokens_to_ids(marks), strict=True)),
    )
    images = transformers.Qwen2VLImageProcessorPil(
        patch_size=4, size={"shortest_edge": 64, "longest_edge": 2048}
    )
    return config, tokenizer, images, {"processor_class": "Qwen3VLProcessor"}


def _gemma3(_):
    tokenizer = _tokenizer("<boi>", _GEMMA_TOKENS)
    config = transformers.Gemma3Config(
        text_config=_text("gemma3"),
        vision_config=_ENCODER | {"image_size": 40},
        mm_tokens_per_image=25,
        image_token_index=tokenizer.image_token_id,
    )
    images = transformers.Gemma3ImageProcessorPil(size={"height": 40, "width": 40})
    return config, tokenizer, images, {"processor_class": "Gemma3Processor", "image_seq_length": 25}


def _gemma4(family):
    audio = {"audio_token": "<audio>", "boa_token": "<boa>", "eoa_token": "<eoa>"}
    tokenizer = _tokenizer("<img>", _GEMMA_TOKENS | audio, ["<|video|>"])
    both_ways = "vision" if family.endswith("both_ways") else None
    config = transformers.Gemma4Config(
        text_config=_text(
            "gemma4", vocab_size_per_layer_input=288, use_bidirectional_attention=both_ways
        ),
        vision_config=_ENCODER
        | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 256},
        image_token_id=tokenizer.image_token_id,
    )
    images = transformers.Gemma4ImageProcessorPil(patch_size=4, max_soft_tokens=70)
    return config, tokenizer, images, {"processor_class": "Gemma4Processor"}


def save(family, folder):
    """Writes a checkpoint as the hub has them, and returns its folder."""
    makers = {"smolvlm": _smolvlm, "qwen3_5": _qwen, "gemma3": _gemma3, "gemma4": _gemma4}
    make = next(one for name, one in makers.items() if family.startswith(name))
    config, tokenizer, images, processor = make(family)
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    for name, weight in model.named_parameters():  # so that a picture changes the answer
        if weight.ndim > 1 and not re.search("language_model|text_model|lm_head", name):
            weight.data.normal_(std=0.5)
    model.generation_config.eos_token_id = None
    tiny.save(tiny.randomise_norms(model), folder, tokenizer)
    images.save_pretrained(folder)
    if family.startswith("gemma4"):
        processor["feature_extractor"] = {"feature_extractor_type": "Gemma4AudioFeatureExtractor"}
    Path(folder, "processor_config.json").write_text(json.dumps(processor))
    return str(folder)


class Original:
    """A checkpoint as transformers alone runs it."""

    def __init__(self, folder):
        self.folder = folder
        self.model = transformers.AutoModelForImageTextToText.from_pretrained(folder)
        kind = transformers.PROCESSOR_MAPPING[type(self.model.config)]
        self.processor = without_videos(kind).from_pretrained(folder)

    def inputs(self, messages, **options):
        text = self.processor.tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, tokenize=False
        )
        parts = [part for one in messages for part in one["content"] if isinstance(part, dict)]
        images = [part["image"] for part in parts if part["type"] == "image"]
        images = [list(map(transformers.image_utils.load_image, images))] if images else None
        return self.processor(text=[text], images=images, return_tensors="pt", **options)

    def answer(self, messages, count=12, **options):
        """Returns the prompt's tokens and the greedy answer's."""
        inputs = self.inputs(messages, **options)
        prompt = inputs["input_ids"][0].tolist()
        output = self.model.generate(**inputs, max_new_tokens=count, do_sample=False)
        return prompt, output[0, len(prompt) :].tolist()


def picture(seed, width=40, height=28):
    blocks = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), np.uint8)
    return Image.fromarray(blocks).resize((width, height), Image.Resampling.NEAREST)


def file_bytes(image, format="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()


def url(data):
    data = data if isinstance(data, bytes) else file_bytes(data)
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def asking(*pieces):
    """One message of the user's, in which a string is text and anything else an image."""
    parts = [
        {"type": "text", "text": one} if isinstance(one, str) else {"type": "image", "image": one}
        for one in pieces
    ]
    return [{"role": "user", "content": parts}]
