"""Asking a server which engine it is, and which model it serves."""

from typing import Any

from logitcheck.errors import InputError
from logitcheck.runners.servers.connection import Connection
from logitcheck.runners.servers.engine import Engine, model_cards
from logitcheck.runners.servers.id_engines import LlamaCpp, OpenAi, SgLang, Vllm
from logitcheck.runners.servers.text_engines import Ollama, Tgi

# Those with the most telling signatures come first.
ENGINES: dict[str, type[Engine]] = {
    "llama.cpp": LlamaCpp,
    "sglang": SgLang,
    "tgi": Tgi,
    "ollama": Ollama,
    "vllm": Vllm,
    "openai": OpenAi,
}
_MODELS_LISTED = 5


def discover(connection: Connection, api: str | None, model: str | None) -> tuple[str, str | None]:
    """The API and the model. A given model must be among those that the server lists."""
    cards = model_cards(connection)
    return api or _api(connection, cards), _model(cards, model)


def _api(connection: Connection, cards: list[dict[str, Any]]) -> str:
    for name, engine in ENGINES.items():
        if engine.owner and any(card.get("owned_by") == engine.owner for card in cards):
            return name
    for name, engine in ENGINES.items():
        if any(key in connection.ask_if_served(path) for path, key in engine.signatures.items()):
            return name
    if not cards:
        raise InputError(f"this is no known kind of server; name its API, one of {', '.join(ENGINES)}")
    return "openai"


def _model(cards: list[dict[str, Any]], wanted: str | None) -> str | None:
    names = [str(card.get("id")) for card in cards]
    served = ", ".join(names[:_MODELS_LISTED]) + (", ..." if len(names) > _MODELS_LISTED else "")
    if wanted is None:
        if len(names) > 1:
            raise InputError(f"the server has several models; choose one of {served}")
        return next(iter(names), None)
    known = [*names, *(alias for card in cards for alias in card.get("aliases") or ())]
    if cards and wanted not in known and f"{wanted}:latest" not in known:  # Ollama's default tag
        raise InputError(f"the server has no model {wanted!r}, only {served}")
    return wanted
