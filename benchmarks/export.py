"""Export the benchmark models that are published for PyTorch: `python benchmarks/export.py NAME FILE`.

Needs `pip install torch transformers onnxscript`, and not Trivium, so it can run in another environment.
"""

import argparse

import torch
import transformers

OPSET = 20
SIDES = ("decoder", "encoder")


class FirstOutput(torch.nn.Module):
    """Gives a plain tensor where transformers gives a record."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        return self.model(x)[0]


class CachedDecoder(torch.nn.Module):
    """One decoding step, with the key-value cache as a flat list of tensors."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask, position_ids, past):
        cache = filled(past)
        result = self.model(
            input_ids, attention_mask=attention_mask, position_ids=position_ids, past_key_values=cache
        )
        return result.logits, *flattened(cache)


class CachedSpeechEncoder(torch.nn.Module):
    """Whisper's encoder, up to the keys and values that each layer of the decoder attends to."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_features):
        heard, heads = self.model.encoder(input_features)[0], self.model.config.decoder_attention_heads
        attentions = [layer.encoder_attn for layer in self.model.decoder.layers]
        projected = (project(heard) for each in attentions for project in (each.k_proj, each.v_proj))
        return tuple(each.unflatten(2, (heads, -1)).transpose(1, 2) for each in projected)


class CachedSpeechDecoder(torch.nn.Module):
    """One step of Whisper's decoder, with its own cache and the encoder's."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, past, heard):
        own = filled(past)
        cache = transformers.EncoderDecoderCache(own, filled(heard))
        # With the encoder's keys and values cached, its output only has to be there.
        unused = heard[0].transpose(1, 2).flatten(2)
        hidden = self.model.model.decoder(input_ids, encoder_hidden_states=unused, past_key_values=cache)[0]
        return self.model.proj_out(hidden), *flattened(own)


def filled(tensors):
    cache = transformers.DynamicCache()
    for layer, (keys, values) in enumerate(zip(tensors[::2], tensors[1::2], strict=True)):
        cache.update(keys, values, layer)
    return cache


def flattened(cache):
    return [tensor for layer in cache.layers for tensor in (layer.keys, layer.values)]


def save(module, example, path, **options):
    torch.onnx.export(
        module.eval(), example, path, opset_version=OPSET, external_data=False, verbose=False, **options
    )


def classifier(repository, path):
    model = transformers.AutoModelForImageClassification.from_pretrained(repository)
    example = (torch.zeros(1, 3, 224, 224),)
    save(FirstOutput(model), example, path, input_names=["pixel_values"], output_names=["logits"])


def speech_encoder(repository, path):
    model = transformers.WhisperModel.from_pretrained(repository).encoder
    example = (torch.zeros(1, 80, 3000),)
    save(
        FirstOutput(model), example, path, input_names=["input_features"], output_names=["last_hidden_state"]
    )


def decoder(repository, path):
    model = transformers.AutoModelForCausalLM.from_pretrained(repository, attn_implementation="eager")
    config = model.config
    slots = [f"{layer}.{part}" for layer in range(config.n_layer) for part in ("key", "value")]
    past = [torch.zeros(2, config.n_head, 5, config.n_embd // config.n_head) for _ in slots]
    tokens, mask = torch.ones(2, 3, dtype=torch.int64), torch.ones(2, 8, dtype=torch.int64)
    new = {0: "batch", 1: "length"}
    save(
        CachedDecoder(model),
        (tokens, mask, tokens.cumsum(1) + 4, past),
        path,
        input_names=["input_ids", "attention_mask", "position_ids", *(f"past_key_values.{s}" for s in slots)],
        output_names=["logits", *(f"present.{slot}" for slot in slots)],
        dynamic_shapes=(
            new,
            {0: "batch", 1: "total_length"},
            new,
            [{0: "batch", 2: "past_length"}] * len(past),
        ),
    )


def speech_slots(config, side):
    return [f"{layer}.{side}.{part}" for layer in range(config.decoder_layers) for part in ("key", "value")]


def cached_speech_encoder(repository, path):
    model = transformers.WhisperModel.from_pretrained(repository)
    names = [f"past_key_values.{slot}" for slot in speech_slots(model.config, "encoder")]
    example = (torch.zeros(1, 80, 3000),)
    save(CachedSpeechEncoder(model), example, path, input_names=["input_features"], output_names=names)


def speech_decoder(repository, path):
    whisper = transformers.WhisperForConditionalGeneration
    model = whisper.from_pretrained(repository, attn_implementation="eager")
    config = model.config
    heads, own, other = config.decoder_attention_heads, *(speech_slots(config, s) for s in SIDES)
    past, heard = ([torch.zeros(2, heads, n, config.d_model // heads) for _ in own] for n in (5, 1500))
    save(
        CachedSpeechDecoder(model),
        (torch.ones(2, 3, dtype=torch.int64), past, heard),
        path,
        input_names=["input_ids", *(f"past_key_values.{slot}" for slot in (*own, *other))],
        output_names=["logits", *(f"present.{slot}" for slot in own)],
        dynamic_shapes=(
            {0: "batch", 1: "length"},
            [{0: "batch", 2: "past_length"}] * len(past),
            [{0: "batch"}] * len(heard),
        ),
    )


EXPORTS = {
    "resnet50": (classifier, "microsoft/resnet-50"),
    "vit-base": (classifier, "google/vit-base-patch16-224"),
    "whisper-encoder": (speech_encoder, "openai/whisper-tiny"),
    "whisper-cached-encoder": (cached_speech_encoder, "openai/whisper-tiny"),
    "whisper-decoder": (speech_decoder, "openai/whisper-tiny"),
    "distilgpt2": (decoder, "distilbert/distilgpt2"),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=EXPORTS)
    parser.add_argument("file")
    arguments = parser.parse_args()
    export, repository = EXPORTS[arguments.name]
    export(repository, arguments.file)
