COMPILER: str
CUDA_ARCHS: str
CUDA_VERSION: str | None
RECORD_WORDS: int
PAIR_RECORD_WORDS: int
SEARCH_WORDS: int
BINS: int
MOST_RANGES: int
SMALLEST_PARAMETER: float
LARGEST_PARAMETER: float

def available_cpu_isas() -> list[str]: ...
def cpu_isa() -> str: ...
def set_cpu_isa(name: str, /) -> None: ...
