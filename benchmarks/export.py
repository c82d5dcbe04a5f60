"""Export the benchmark models that are published for PyTorch: `python benchmarks/export.py NAME FILE`.

Needs `pip install torch transformers onnxscript`, and not Trivium, so it can run in another environment.
"""

import argparse

import torch
import transformers

OPSET = 20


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
        cache = transformers.DynamicCache()
        for layer, (keys, values) in enumerate(zip(past[::2], past[1::2], strict=True)):
            cache.update(keys, values, layer)
        result = self.model(
            input_ids, attention_mask=attention_mask, position_ids=position_ids, past_key_values=cache
        )
        present = [tensor for layer in cache.layers for tensor in (layer.keys, layer.values)]
        return result.logits, *present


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


EXPORTS = {
    "resnet50": (classifier, "microsoft/resnet-50"),
    "vit-base": (classifier, "google/vit-base-patch16-224"),
    "whisper-encoder": (speech_encoder, "openai/whisper-tiny"),
    "distilgpt2": (decoder, "distilbert/distilgpt2"),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=EXPORTS)
    parser.add_argument("file")
    arguments = parser.parse_args()
    export, repository = EXPORTS[arguments.name]
    export(repository, arguments.file)
