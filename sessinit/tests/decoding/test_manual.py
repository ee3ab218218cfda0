"""Each encoding in the manual has a test, and the manual lists every quantisation scheme."""

from sessinit.decoding.quantisation.schemes import DECODED, REFUSED
from sessinit.tests.helpers import ROOT

TESTS = {
    "decoding/test_quantised.py": {
        "test_keras_modes_at_every_width": ["Keras int8", "Keras int4 by channel", "Keras int4 by group"],
        "test_keras_gptq_and_awq": ["Keras GPTQ", "Keras AWQ"],
        "test_keras_ternary_and_float8": ["Keras ternary", "Keras float8"],
        "test_compressed_tensors": ["int8 with scales", "FP8 with scales", "FP8 with exponents (MXFP8)"],
        "test_bitsandbytes": ["bitsandbytes int8"],
    },
    "decoding/test_encodings.py": {
        "test_dynamically_quantised_torch": ["PyTorch quantised tensor"],
        "test_reparametrised_weights": ["Weight norm", "Spectral norm"],
        "test_stacked_and_turned_parametrisations": ["Pruning"],
    },
    "decoding/test_old_layouts.py": {
        "test_cudnn_layouts": ["cuDNN's LSTM and GRU"],
        "test_files_of_keras_1": ["Keras 1's gates", "Keras 1's transposed convolutions"],
        "test_a_tf1_lstm_cell": ["TensorFlow 1's LSTM"],
        "test_a_file_of_keras_2_on_theano": ["Theano's convolutions"],
    },
    "sources/test_onnx.py": {"test_dequantize_linear": ["ONNX's DequantizeLinear"]},
    "originals/test_graph_exports.py": {"test_dequantize": ["TensorFlow's Dequantize"]},
    "sources/test_gguf.py": {
        "test_quantised_rows_go_into_a_dense_layer": ["GGUF's block types"],
        "test_llama_rows_get_their_order_back": ["GGUF's changed tensors"],
        "test_second_scales_are_multiplied_in": ["GGUF's second scales"],
    },
}


def test_each_row_has_a_test():
    for file, tests in TESTS.items():
        text = (ROOT / "sessinit/tests" / file).read_text()
        assert not [test for test in tests if f"def {test}(" not in text]
    tested = [name for tests in TESTS.values() for names in tests.values() for name in names]
    assert sorted(tested) == sorted(row[0] for row in rows_under("What is decoded"))


def rows_under(heading):
    section = (ROOT / "docs/encodings.md").read_text().split(f"## {heading}\n")[1].split("\n## ")[0]
    return [line.strip("| ").split(" | ") for line in section.splitlines() if line.startswith("| ")][1:]


def test_the_manual_lists_the_schemes():
    assert DECODED.keys() <= {row[0] for row in rows_under("What is decoded")}
    assert rows_under("What is refused") == [
        [name, ", ".join(f"`{e}`" for e in ends)] for name, ends in REFUSED.items()
    ]
