import pytest
from benchmarks.models.tiny import tiny_model

from support.commands import run

FACTORIES = """
from support.live_models import plain_pair

def reference():
    return plain_pair()[1]

def port():
    model = reference()
    model.body[1].approximate = "tanh"
    return model

def number():
    return 3
"""


@pytest.fixture(scope="module")
def factories(tmp_path_factory):
    path = tmp_path_factory.mktemp("code") / "live_factories.py"
    path.write_text(FACTORIES)
    return path


def test_functions_give_the_models(factories):
    outcome = run("models", f"{factories}:port", f"{factories}:reference", "--dtype", "bfloat16", "--json")
    assert (outcome.status, outcome.json["module"]) == (1, "body.1")


def test_a_folder_is_checked_against_itself_or_against_another_way_to_run_it(tmp_path):
    tiny_model("llama").save_pretrained(tmp_path)
    alone = run("models", tmp_path, "--probes", "causal,padded")
    assert alone.status == 0
    assert "the model agrees with itself" in alone.words
    paired = run(
        "models",
        tmp_path,
        "--dtype",
        "float16",
        "--expected-attn-implementation",
        "eager",
        "--probes",
        "short",
        "--verbose",
    )
    assert paired.status == 0
    assert "model.layers.1.mlp.down_proj" in paired.words


@pytest.mark.parametrize(
    ("function", "flags", "words"),
    [
        ("number", [], "not a torch.nn.Module"),
        ("port", ["--probes", "backward"], "not a probe of a model against itself"),
        ("port", ["--prompt", "hello"], "a tokenizer is needed"),
        ("port", ["--attn-implementation", "sdpa"], "cannot build the model"),
    ],
)
def test_bad_input_is_refused(factories, function, flags, words):
    assert words in run("models", f"{factories}:{function}", *flags).refusal
