"""The prompts that `record` and the demo use when given none."""

SHORT_PROMPTS = (
    "The capital of France is",
    "def fibonacci(n):\n    if n < 2:\n        return",
    "In 1969, 12 + 30 = 42. ¿Dónde está el café? 東京は",
)

# About 500 tokens. Faults in rotary embeddings, sliding windows and caches need distance to show, so
# its late sentences depend on names and numbers from its early ones.
LONG_PROMPT = (
    "The lighthouse on Skerry Point was built in 1874, and for most of its life it was kept by one "
    "family. The first keeper, Agnes Morrow, climbed its 212 steps every evening to light the lamp, and "
    "every morning to put it out. She kept a logbook in green ink, in which she wrote down the wind, the "
    "state of the sea and the name of every ship that passed. Her brother Thomas brought oil and flour "
    "from the village of Hallow Bay once a fortnight, in a small boat called the Petrel.\n\n"
    "In the winter of 1881 a storm blew for nine days. On the third night the clockwork that turned the "
    "lens broke down, and Agnes pushed the lens round by hand until dawn, counting aloud so that the "
    "flashes would keep their proper rhythm: two short, one long, and then twelve seconds of darkness. "
    "She knew that a light with the wrong rhythm is worse than no light at all, because a captain who "
    "sees it believes that he is somewhere else. A grain ship, the Northern Star, was beating up the "
    "coast that night with thirty-one people on board. Her captain counted the flashes, checked them "
    "against his chart, and turned away from the rocks with less than a mile to spare.\n\n"
    "When the weather cleared, an engineer came out from the city to mend the clockwork. He found that "
    "a single brass pin, no longer than a fingernail, had worn through. He replaced it, left a dozen "
    "spares in a tobacco tin, and asked whether he might read the logbook. The entry for the night of "
    "the storm was the shortest in the whole volume. It gave the direction of the wind, noted that the "
    "machinery had failed at ten minutes past eleven, and added that the light had been shown as usual.\n\n"
    "The lamp was changed to electricity in 1932, and the last keeper left in 1987. Today the tower is "
    "a museum, and visitors who climb all 212 steps can see the tobacco tin, the worn brass pin and the "
    "logbook, still open at the same page of green ink. In the harbour at Hallow Bay there is a copy of "
    "the boat in which Thomas carried the oil, and children are told how the Northern Star was saved. "
    "The light still gives two short flashes and one long one, followed by twelve seconds of darkness, "
    "just as it did on the night when it was turned by hand by Agnes Morrow."
)
