"""Runs a BERT model from Hugging Face on ONNX Runtime, with 8-bit weights, which needs no PyTorch and little time."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from onnx import NodeProto, TensorProto, helper, numpy_helper
from safetensors.numpy import load_file
from tokenizers import Encoding, Tokenizer

Floats = NDArray[np.float32]

# ONNX Runtime's own operators, as opposed to the standard ones.
FUSED = "com.microsoft"


class Encoder:
    """The ONNX graph from the embeddings of a text's tokens to their last hidden states."""

    def __init__(self, config: dict[str, Any], weights: dict[str, Floats]) -> None:
        self.config, self.weights = config, weights
        self.nodes: list[NodeProto] = []
        self.constants: list[TensorProto] = []

    def constant(self, value: NDArray[Any]) -> str:
        self.constants.append(numpy_helper.from_array(value, f"constant{len(self.constants)}"))
        return self.constants[-1].name

    def node(self, operator: str, *inputs: str, **attributes: Any) -> str:
        output = f"node{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, inputs, [output], **attributes))
        return output

    def linear(self, x: str, name: str) -> str:
        matrix = self.weights[f"{name}.weight"].T.copy()
        scale = (np.abs(matrix).max(axis=0) / 127).astype(np.float32)
        quantized, zero = np.round(matrix / scale).astype(np.int8), np.zeros(len(scale), np.int8)
        operands = map(self.constant, (quantized, scale, zero, self.weights[f"{name}.bias"]))
        return self.node("DynamicQuantizeMatMul", x, *operands, domain=FUSED)

    def norm(self, x: str, name: str) -> str:
        operands = (self.constant(self.weights[f"{name}.LayerNorm.{kind}"]) for kind in ("weight", "bias"))
        return self.node("LayerNormalization", x, *operands, epsilon=self.config["layer_norm_eps"])

    def output(self, x: str, residual: str, name: str) -> str:
        return self.norm(self.node("Add", self.linear(x, f"{name}.dense"), residual), name)

    def layer(self, x: str, name: str) -> str:
        parts = (self.linear(x, f"{name}.attention.self.{part}") for part in ("query", "key", "value"))
        attention = self.node("MultiHeadAttention", *parts, domain=FUSED, num_heads=self.config["num_attention_heads"])
        x = self.output(attention, x, f"{name}.attention.output")
        wide = self.node("Gelu", self.linear(x, f"{name}.intermediate.dense"), domain=FUSED)
        return self.output(wide, x, f"{name}.output")

    def serialize(self) -> bytes:
        x = self.norm("tokens", "embeddings")
        for number in range(self.config["num_hidden_layers"]):
            x = self.layer(x, f"encoder.layer.{number}")
        shape: list[int | str] = [1, "length", self.config["hidden_size"]]
        first, last = (helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name in ("tokens", x))
        graph = helper.make_graph(self.nodes, "encoder", [first], [last], self.constants)
        operators = [helper.make_opsetid("", 17), helper.make_opsetid(FUSED, 1)]
        return bytes(helper.make_model(graph, opset_imports=operators, ir_version=9).SerializeToString())


class Bert:
    """An embedding model with mean pooling, or a cross-encoder. It uses one thread."""

    def __init__(self, model: str) -> None:
        config = json.loads(Path(hf_hub_download(model, "config.json")).read_text(encoding="utf-8"))
        if config["model_type"] != "bert":
            raise ValueError(f"{model} is not a BERT model")
        stored = load_file(hf_hub_download(model, "model.safetensors"))
        self.weights: dict[str, Floats] = {name.removeprefix("bert."): value for name, value in stored.items()}
        self.tokenizer = Tokenizer.from_file(hf_hub_download(model, "tokenizer.json"))
        self.tokenizer.no_padding()
        self.tokenizer.enable_truncation(config["max_position_embeddings"])
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self.session = onnxruntime.InferenceSession(Encoder(config, self.weights).serialize(), options)

    def states(self, text: Encoding) -> Floats:
        words, positions, types = (
            self.weights[f"embeddings.{kind}_embeddings.weight"] for kind in ("word", "position", "token_type")
        )
        tokens = words[text.ids] + positions[: len(text.ids)] + types[text.type_ids]
        return np.asarray(self.session.run(None, {"tokens": tokens[np.newaxis]})[0][0])

    def dense(self, x: Floats, name: str) -> Floats:
        return self.weights[f"{name}.weight"] @ x + self.weights[f"{name}.bias"]

    def embed(self, text: str) -> Floats:
        return np.asarray(self.states(self.tokenizer.encode(text)).mean(axis=0))

    def score(self, query: str, passage: str) -> Floats:
        first = self.states(self.tokenizer.encode(query, passage))[0]
        return self.dense(np.tanh(self.dense(first, "pooler.dense")), "classifier")
