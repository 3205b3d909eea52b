"""Choosing the probes for a pair of models."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from logitcheck.checks.model.pair import ModelPair, NoLanguageModelError
from logitcheck.checks.model.probes.catalogue import ONLY_DECODERS, Catalogue, chosen_probes, probe_of_tokens
from logitcheck.checks.model.probes.inputs import differentiated, has_floats, parsed_inputs
from logitcheck.checks.model.probes.lengths import has_rotary_positions
from logitcheck.checks.model.probes.probe import Probe, TokenBatch, for_encoder_decoder, probe_of_step
from logitcheck.checks.model.probes.recorded import recorded_probes
from logitcheck.checks.model.probes.tokens import TokenSource
from logitcheck.checks.model.probes.training import probe_of_training
from logitcheck.errors import InputError
from logitcheck.replay.weights.differences import suspect_tokens
from logitcheck.runners.recorded import TraceRunner
from logitcheck.traces.outputs import has_labels
from logitcheck.traces.recording import Step

MAX_TOKENS = 8300

_ON_ANY_INPUTS = {"inputs", "backward", "training"}


@dataclass(frozen=True, kw_only=True)
class ProbePlanner:
    """The arguments of `check_model` that say what the models are run on."""

    probes: Sequence[str] | str | None
    inputs: Any
    tokenizer: Any
    seed: int
    max_tokens: int
    activation_limit: int

    def planned(self, models: ModelPair) -> list[Probe]:
        """In the order in which they are to run."""
        if isinstance(models.actual, TraceRunner):
            return list(recorded_probes(models.actual.trace))
        has_inputs = self.inputs is not None
        names = chosen_probes(self.probes, is_self_check=models.is_self_check, has_inputs=has_inputs)
        facts, given = (models.actual.facts, models.expected.facts), None
        if has_inputs:
            is_function = models.expected.is_function and not models.is_self_check
            given = parsed_inputs(self.inputs, self.tokenizer, *facts, is_function=is_function)
        if models.is_self_check and (models.has_decoder or isinstance(given, Step)):
            raise InputError(
                "only a decoder that takes token ids can be checked against itself; give expected"
            )
        catalogue = None if names == ["inputs"] else self._catalogue_if_usable(models, given)
        if catalogue is None and self.probes is not None and (rest := set(names) - _ON_ANY_INPUTS):
            raise InputError(f"the probe {min(rest)!r} needs a model that can be called on token ids alone")
        planned: list[Probe] = []
        for name in names:
            planned += _on_given_inputs(name, given, models, has_catalogue=catalogue is not None)
            planned += _from_catalogue(name, catalogue, models) if catalogue else ()
        return planned

    def _catalogue_if_usable(self, models: ModelPair, given: TokenBatch | Step | None) -> Catalogue | None:
        """None if the models run only on the inputs that the user gave, such as images."""
        if not isinstance(given, Step):
            return self._catalogue(models)
        try:
            return self._catalogue(models) if "input_ids" in given.arguments else None
        except NoLanguageModelError:
            return None

    def _catalogue(self, models: ModelPair) -> Catalogue:
        vocabulary, settings = models.vocabulary(), models.expected.facts.settings
        # On a GPU, an index past a table ends the process.
        is_on_cpu = models.actual.facts.device == models.expected.facts.device == "cpu"
        heads = math.prod(settings.get(name) or 1 for name in ("num_hidden_layers", "num_attention_heads"))
        return Catalogue(
            TokenSource(vocabulary, self.tokenizer, self.seed, models.actual.facts.settings | settings),
            models.lengths,
            suspects=suspect_tokens(models.pairing, vocabulary),
            max_tokens=int(min(self.max_tokens, models.actual.max_tokens)),
            longest_whole=models.actual.longest_whole,
            longest_backward=math.sqrt(self.activation_limit / 4 / heads),  # a float32 square for each head
            is_self_check=models.is_self_check,
            labels=models.labels,
            may_overrun=has_rotary_positions(settings) and is_on_cpu,
        )


def _on_given_inputs(
    name: str, given: TokenBatch | Step | None, models: ModelPair, *, has_catalogue: bool
) -> Iterator[Probe]:
    if isinstance(given, TokenBatch) and name == "inputs":
        probe = probe_of_tokens(given, is_self_check=models.is_self_check)
        yield replace(probe, key_positions=[one.position for one in models.lengths])
    if not isinstance(given, Step):
        return
    # On token ids alone, the catalogue's probes show the same gradients.
    shows_more = not has_catalogue or has_floats(given) or has_labels(given.arguments)
    if name == "inputs":
        yield probe_of_step(name, "your inputs", given)
    elif name == "backward" and shows_more:
        step = replace(differentiated(given), is_second=True)
        yield probe_of_step(name, "backward on your inputs", step, backward=True)
    elif name == "training" and shows_more and not models.expected.is_function:
        yield probe_of_training(differentiated(given), "training step on your inputs")


def _from_catalogue(name: str, catalogue: Catalogue, models: ModelPair) -> list[Probe]:
    # Only a model that predicts the next token has to be blind to it.
    if name == "inputs" or (name == "causal" and not models.has_logits):
        return []
    if not models.has_decoder:
        return catalogue.probes(name)
    probes = [] if name in ONLY_DECODERS else catalogue.probes(name)
    return [one if one.obstacle else for_encoder_decoder(one) for one in probes]
